"""Readers and writers, a file for each format. All of them work in blocks, in constant memory."""
