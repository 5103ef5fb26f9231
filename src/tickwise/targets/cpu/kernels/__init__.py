"""One file for each family of kernels. Every file here is loaded, and needs no other entry."""
