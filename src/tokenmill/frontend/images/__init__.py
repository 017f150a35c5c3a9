"""From the images in a request to what the model's image processor makes of them."""
