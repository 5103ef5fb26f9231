"""Each ATen op, spelled with primitives. A composite needs no shape, time or C rule of its own."""
