"""Several processes: finding them, starting them, keeping them in step, and spreading a model over them."""
