"""When a running answer makes way for another request."""
