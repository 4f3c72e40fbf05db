"""The texts that directions come from: which emotions, reading stories, and writing them."""
