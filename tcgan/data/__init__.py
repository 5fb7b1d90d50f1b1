"""From folders and archives to prepared datasets."""
