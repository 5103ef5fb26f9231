"""What single layers are made of: their bases, their timing, and how they are called."""
