"""One file per loop shape. Each fills a `Kernel` from the places of its operands."""
