"""The fast forms behind the ops, on bare arrays. They trust their arguments: the ops check them."""
