"""Tiny packages, so that tests of installing need no index."""

import zipfile


def build_wheel(folder, version, name="rare-package", module="rare"):
    """A wheel whose one module has its `VERSION`."""
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{module}.py", f"VERSION = {version!r}")
        for file, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": f"{module}.py,,\n",
        }.items():
            archive.writestr(f"{stem}.dist-info/{file}", text)
    return path


def install(folder, version, **names):
    """Put such a package in a folder, as pip would. Returns the folder."""
    wheel = build_wheel(folder, version, **names)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    wheel.unlink()
    return folder
