"""What models are written against (`ops`), and the backends that run them."""
