"""What training stores: runs, studies, model files, and the verdict on them."""
