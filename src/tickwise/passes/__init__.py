"""Graph passes. They dispatch on an op's role, and know nothing about back ends."""
