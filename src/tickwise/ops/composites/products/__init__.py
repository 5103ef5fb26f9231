"""Matrix products, sums and the normalisations made of them."""
