"""Predicting a georeferenced scene by windows, to a GeoTIFF or to GeoJSON."""
