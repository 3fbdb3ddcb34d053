"""Constants and types of bands. Reading images needs them, and must not import pydantic."""

RGB_CHANNELS = 3

type SensorRange = tuple[float, float]
"""The values that are scaled to 0 and to 1."""

UINT8_RANGE = (0, 255)
