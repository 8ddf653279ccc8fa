"""Putting captions where they are used: tables, sidecar files, and copies of the images."""

from raycap.delivery.output import Output, SourceImage, Sources
from raycap.delivery.outputs import Delivery, DeliveryOptions
