# MOVED
from raycap.delivery import Delivery  # noqa: F401
from raycap.delivery import DeliveryOptions  # noqa: F401
