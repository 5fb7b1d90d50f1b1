"""Train image generators where labels or images are scarce."""
