# MOVED
from raycap.data.readers.parquet import EmbeddedImage  # noqa: F401
from raycap.data.readers.parquet import PARQUET_MAGIC as MAGIC  # noqa: F401
from raycap.data.readers.parquet import read_parquet as read  # noqa: F401
from raycap.data.readers.parquet import read_images  # noqa: F401
from raycap.data.readers.parquet import restore_image_names  # noqa: F401
