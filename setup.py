"""Ships the configs inside the package, where `d2q.engine.get_config` finds them."""

from setuptools import find_packages, setup

CONFIG_PACKAGES = {
    "d2q.configs": "configs",
    "d2q.configs.common": "configs/common",
    "d2q.configs.D2QDETR": "projects/D2QDETR/configs",
    "d2q.configs.D2Former": "projects/D2Former/configs",
}

setup(
    packages=[*find_packages(include=["d2q", "d2q.*"]), *CONFIG_PACKAGES],
    package_dir=CONFIG_PACKAGES,
    package_data={
        "d2q.ops": ["csrc/*"],
        "d2q.weights": ["*.safetensors", "README.md"],
        "": ["*.html", "*.jinja", "*.css", "py.typed"],
    },
)
