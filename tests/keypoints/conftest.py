from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from d2q.demo import generate_scene
from d2q.keypoints.matcher import save_matcher
from d2q.keypoints.network import D2Former


@pytest.fixture(scope="session")
def scene_image():
    return generate_scene(np.random.default_rng(0), 900, 800)[0]


@pytest.fixture(scope="session")
def unrelated_image():
    return generate_scene(np.random.default_rng(1), 400, 300)[0]


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """An untrained model, which is only equivariant to translations by a multiple of its stride."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_matcher(path, D2Former(widths=(8, 16, 32), depths=(0, 1, 1), descriptor_size=32))
    return path


@pytest.fixture(scope="session")
def posed_views(tmp_path_factory, scene_image):
    """Three ray-traced views of a board at z = 3 in front of a wall at z = 6, and their pair list.

    `points[i]` holds the world coordinates of every pixel of view i.
    """
    directory = tmp_path_factory.mktemp("rendered")
    intrinsics = [np.array([[f, 0, 161.0], [0, f, 118.0], [0, 0, 1]]) for f in (300, 330, 280)]
    poses = [np.eye(4) for _ in intrinsics]  # from the world to the camera
    for pose, rotation_vector, translation in zip(
        poses,
        [(0.02, 0, 0), (0, 0.12, 0.05), (-0.05, -0.1, 0)],
        [(0, 0, 0), (-0.7, 0.1, 0), (0.6, -0.3, 0.2)],
        strict=True,
    ):
        pose[:3, :3], pose[:3, 3] = cv2.Rodrigues(np.array(rotation_vector, float))[0], translation

    points, pixels = [], np.dstack([*np.meshgrid(np.arange(320), np.arange(240)), np.ones((240, 320))])
    for index, (camera, pose) in enumerate(zip(intrinsics, poses, strict=True)):
        camera_center, rays = np.linalg.inv(pose)[:3, 3], pixels @ np.linalg.inv(camera).T @ pose[:3, :3]
        board_depth, wall_depth = ((z - camera_center[2]) / rays[..., 2] for z in (3, 6))
        on_board = (np.abs((camera_center + rays * board_depth[..., None])[..., :2]) < 0.7).all(-1)
        depth = np.where(on_board, board_depth, wall_depth)
        points.append(camera_center + rays * depth[..., None])
        texels = np.where(
            on_board[..., None], points[-1][..., :2] * 100 + 700, points[-1][..., :2] * 55 + 300
        )
        image = cv2.remap(scene_image, texels.astype(np.float32), None, cv2.INTER_LINEAR)
        cv2.imwrite(str(directory / f"{index}.png"), image)
        np.save(directory / f"{index}.npy", depth)
        cv2.imwrite(str(directory / f"{index}-depth.png"), (depth * 1000).round().astype(np.uint16))

    def format_pair(a, b, rot90_counts="0 0"):
        values = np.concatenate([intrinsics[a], intrinsics[b], poses[b] @ np.linalg.inv(poses[a])], axis=None)
        return f"{a}.png {b}.png {rot90_counts} {' '.join(map(str, values))} {a}.npy {b}-depth.png\n"

    (directory / "pairs.txt").write_text(
        format_pair(0, 1) + format_pair(1, 2, "1 1") + format_pair(0, 2, "3 3")
    )
    return SimpleNamespace(pairs=directory / "pairs.txt", points=points)
