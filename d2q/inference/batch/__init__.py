"""`d2q predict`, in three steps that each depend only on the step before.

1. `catalog`, `layout`, `acquisitions` and `planning` group the images into acquisitions and mosaics.
2. `runner` and `coordinator` predict those, and `store` keeps the detections with their settings.
3. `deduplication` assigns each object to one image, and `writer` writes the requested format.
"""
