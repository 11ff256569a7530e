"""D²Former: keypoint detection, description and image alignment.

Points are (x, y) with integer coordinates at pixel centers, as in OpenCV and the homography benchmarks.
"""
