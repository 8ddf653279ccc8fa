"""The tests start hundreds of processes, which import a sixth faster with fewer collections."""

import gc

gc.set_threshold(100_000)
