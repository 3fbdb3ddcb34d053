"""Small georeferenced files."""

import json

import numpy as np
import rasterio
import shapely
from rasterio import Affine

UTM = "EPSG:32633"
TRANSFORM = Affine(2, 0, 500_000, 0, -2, 5_300_000)


def write_scene(path, pixels, crs=UTM, transform=TRANSFORM, mask=None, **profile):
    """Write `pixels` (H, W) or (H, W, C) as a GeoTIFF, and return `path`."""
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    profile |= {"count": len(bands), "height": bands.shape[1], "width": bands.shape[2]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", dtype=bands.dtype, crs=crs, transform=transform, **profile
    ) as file:
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
    return path


def write_geojson(path, geometries, properties=None, crs=None):
    """Write shapely geometries as a FeatureCollection, and return `path`."""
    features = [
        {"type": "Feature", "properties": values, "geometry": geometry.__geo_interface__}
        for geometry, values in zip(geometries, properties or [None] * len(geometries), strict=True)
    ]
    document = {"type": "FeatureCollection", "features": features}
    if crs:
        document["crs"] = {"type": "name", "properties": {"name": crs}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def read_geojson(path):
    """Return the shapely geometries and the properties of a file's features."""
    features = json.loads(path.read_text())["features"]
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    return geometries, [feature["properties"] for feature in features]


def convert_to_map(geometry, transform=TRANSFORM):
    """Convert a geometry from pixel coordinates, with (0, 0) at the first pixel's corner."""
    return shapely.affinity.affine_transform(geometry, transform.to_shapely())


def write_vrt(path, source, size=(8, 8), band_attributes=""):
    """Write a VRT with one band, which is that of the file name or URL `source`."""
    path.write_text(
        f'<VRTDataset rasterXSize="{size[1]}" rasterYSize="{size[0]}"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{','.join(map(str, TRANSFORM.to_gdal()))}</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1" {band_attributes}><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename><SourceBand>1</SourceBand>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path
