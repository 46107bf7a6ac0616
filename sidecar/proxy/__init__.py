"""One request's life: identify, wait, dispatch, stream, settle."""
