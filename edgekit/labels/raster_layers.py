"""Conversion of rasters to label layers: grayscale, color, palette, multi-band and lossy."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.images import Map, Raster, quantize
from edgekit.labels.encoding import LabelValue
from edgekit.labels.layer import COLOR_FLAG, Layer, Mask, encode_colors

_NOISE_LEVELS = 12  # the error that lossy compression adds, in gray levels
_DOMINANT_COLOR_COUNTS = {2: 2, 3: 16}  # by ndim: this many colors cover half of any label
_MAX_UNQUANTIZED_COLORS = 32
_JPEG_RINGING_WINDOW = 17  # pixels: a block of 8 on each side


def convert_to_layers(raster: Raster, source: object) -> list[Layer]:
    """Convert a raster to one layer, or to a layer per band if its bands are not colors.

    Raises:
        EdgekitError: The raster is a photograph, or its values are out of range. The message names
            `source`.
    """
    if raster.nodata == 0:  # GIS tools commonly declare the background as nodata.
        raster = raster._replace(nodata=None)
    pixels, invalid = _clear_invalid_pixels(raster.pixels, raster.find_valid_pixels(raster.pixels))
    raster = raster._replace(pixels=pixels)
    if raster.palette is not None:
        layers = [_create_palette_layer(raster)]
    elif _has_independent_bands(raster):
        layers = [create_numeric_layer(band, source) for band in np.moveaxis(pixels, -1, 0)]
    else:
        layers = [_create_image_layer(raster, source)]
    return layers if invalid is None else [replace(layer, invalid=invalid) for layer in layers]


def create_numeric_layer(values: NDArray, source: object) -> Layer:
    """Convert a numeric map (H, W) to a layer, in which NaN is nodata.

    Raises:
        EdgekitError: The values are out of range. The message names `source`.
    """
    values, invalid = _clear_invalid_pixels(values, Raster(values).find_valid_pixels(values))
    return Layer(np.ascontiguousarray(_convert_to_integers(values, source)), invalid=invalid)


def _clear_invalid_pixels(pixels: NDArray, valid: Mask | None) -> tuple[NDArray, Mask | None]:
    """Set invalid pixels to 0, and return their mask unless they are the label's background."""
    if valid is None:
        return pixels, None
    valid_values = pixels[valid]
    is_foreground_only = valid_values.any() and (valid_values == valid_values[0]).all()
    pixels = pixels.copy()
    pixels[~valid] = 0
    return pixels, None if is_foreground_only and valid.mean() < 0.5 else ~valid


def _has_independent_bands(raster: Raster) -> bool:
    pixels = raster.pixels
    if pixels.ndim == 2 or pixels.shape[2] == 3:
        return False
    if raster.alpha == "unverified":  # Real alpha hides no content.
        hidden = pixels[..., :-1][pixels[..., -1] == 0]
        return bool(hidden.size and (hidden != hidden[0]).any())
    return raster.alpha is None


def _create_image_layer(raster: Raster, source: object) -> Layer:
    pixels: NDArray = _convert_to_integers(raster.pixels, source)
    if pixels.ndim == 3 and pixels.shape[2] == 2:
        pixels = pixels[..., [0, 0, 0, 1]]
    if pixels.ndim == 3 and _is_opaque_gray(pixels):
        pixels = np.ascontiguousarray(pixels[..., 0])
    if pixels.ndim == 3 and pixels.dtype != np.uint8:
        color_and_alpha = pixels[..., :3], pixels[..., 3:]
        pixels = np.dstack([Layer(bands).gray_levels for bands in color_and_alpha if bands.size])
    if _is_photograph(pixels):
        raise EdgekitError(
            f"{source} looks like a photograph, not a label. Save the lines or the mask alone on a "
            "uniform background, and check that the image and label paths are not swapped."
        )
    if raster.is_lossy:
        return Layer(_threshold_lossy_label(pixels))
    return Layer(pixels) if pixels.ndim == 2 else _create_color_layer(pixels)


def _convert_to_integers(values: NDArray, source: object) -> NDArray[np.integer]:
    if values.dtype.kind in "ui":
        return values
    if values.dtype == bool:
        return values.astype(np.uint8)
    minimum, maximum = float(values.min()), float(values.max())
    if minimum <= -COLOR_FLAG or maximum >= COLOR_FLAG:
        raise EdgekitError(
            f"{source} has values from {minimum:g} to {maximum:g}, which are too large for a "
            "label. Save it with 0 as background and 255 as foreground."
        )
    integers = np.ceil(values)
    if minimum >= 0 and maximum <= 1 and (integers != values).any():
        return quantize(values)
    return integers.astype(np.uint8 if minimum >= 0 and maximum <= 255 else np.int32)


def _is_opaque_gray(pixels: NDArray) -> bool:
    red, green, blue, *alpha = pixels.transpose(2, 0, 1)
    is_opaque = all(band.min() == band.max() > 0 for band in alpha)
    return is_opaque and np.array_equal(red, green) and np.array_equal(red, blue)


def _is_photograph(pixels: NDArray) -> bool:
    """A label is mostly piecewise constant, even with antialiased lines or many objects."""
    rows = np.atleast_3d(pixels[:: len(pixels) // 32 + 1, 1:257])
    if rows.shape[2] == 4:
        rows = rows[..., :3] * (rows[..., 3:] > 0)
    if not rows[:, 1:].size or (rows[:, 1:] == rows[:, :-1]).all(axis=2).mean() > 0.5:
        return False
    grid = np.atleast_3d(pixels[:: len(pixels) // 64 + 1, :: pixels.shape[1] // 64 + 1])[..., :3]
    color_bins = (grid // 4).astype(int) @ (1, 64, 4096)[: grid.shape[2]]
    _, counts = np.unique(color_bins, return_counts=True)
    return bool(np.sort(counts)[-_DOMINANT_COLOR_COUNTS[pixels.ndim] :].sum() < counts.sum() / 2)


def _create_palette_layer(raster: Raster) -> Layer:
    """Read indices as classes, as in PASCAL VOC, unless the palette's order has no meaning."""
    assert raster.palette is not None
    colors = raster.palette[:, :3]
    if np.ptp(colors, axis=1).max() <= _NOISE_LEVELS and raster.palette[:, 3:].all():
        return Layer(colors[:, 1].take(raster.pixels))
    if raster.format == "GIF" or _is_quantizer_palette(raster.palette, raster.pixels):
        return _create_color_layer(raster.colors)
    aliases: dict[LabelValue, tuple[int, ...]] = {
        f"#{colors[index].tobytes().hex()}": (index,) for index in range(255, -1, -1)
    }
    return Layer(raster.pixels, "categorical", aliases=aliases)


def _is_quantizer_palette(palette: NDArray[np.uint8], indices: NDArray) -> bool:
    """Detect a palette generated for this file, in which index 0 need not be the background."""
    alpha = palette[:, 3] if palette.shape[1] == 4 else np.full(256, 255)
    is_black, is_white = (palette[:, :3] == 0).all(axis=1), (palette[:, :3] == 255).all(axis=1)
    if is_black[0] and alpha[1:-1].all():
        return False
    counts = np.bincount(indices.ravel())
    used = slice(len(counts))
    if not counts.all() or not is_black[len(counts) :].all():  # A class palette has unused entries.
        return False
    if len(counts) > _MAX_UNQUANTIZED_COLORS or (alpha[used] % 255).any():
        return True
    background = counts.argmax()
    if alpha[0] == 0 or (background == 0 and is_white[0]):
        return False
    return bool(is_white[background] or is_black[used].any() or not alpha[used].all())


def _create_color_layer(pixels: NDArray[np.uint8]) -> Layer:
    """Give a saturated color full contrast against a black, white or transparent background."""
    codes = encode_colors(pixels)
    red, green, blue, *alpha = pixels.transpose(2, 0, 1)
    if alpha and (alpha[0].min() < alpha[0].max() or not alpha[0].any()):
        opaque = alpha[0] > alpha[0].max() // 2
        codes = opaque * np.where(codes, codes, COLOR_FLAG)  # Opaque black is foreground.
        return Layer(codes, "categorical", opaque * np.uint8(255))
    brightest = np.maximum(np.maximum(red, green), blue)
    darkest = np.minimum(np.minimum(red, green), blue)
    is_on_white = np.count_nonzero(darkest > 128) > np.count_nonzero(brightest < 128)
    return Layer(codes, "categorical", darkest if is_on_white else brightest)


def _threshold_lossy_label(pixels: NDArray[np.uint8]) -> Map:
    """Threshold the luminance to 0 and 255, since chroma subsampling blurs the colors."""
    import cv2

    gray = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels[..., :3], cv2.COLOR_RGB2GRAY)
    has_full_range = gray.min() <= 2 * _NOISE_LEVELS and gray.max() >= 255 - 2 * _NOISE_LEVELS
    if pixels.ndim == 2 and has_full_range:
        return (gray > 128) * np.uint8(255)  # the threshold of the saliency benchmarks
    background = int(np.median(gray[::2, ::2]))
    is_on_white = background - int(gray.min()) > int(gray.max()) - background
    contrast = ((gray.astype(np.int16) - background) * (-1 if is_on_white else 1)).clip(0)
    # Threshold each stroke at half of its local peak, which exceeds the ringing around it.
    local_peak = cv2.dilate(contrast, np.ones((_JPEG_RINGING_WINDOW,) * 2, np.uint8))
    foreground = contrast > np.maximum(local_peak // 2, _NOISE_LEVELS)
    return (foreground != (is_on_white if foreground.any() else background > 128)) * np.uint8(255)
