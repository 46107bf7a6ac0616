"""`headway top`: the queue, live in a terminal."""
