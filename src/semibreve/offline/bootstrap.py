"""The `__main__.py` of a job archive. It unpacks the archive, and then runs the copy of the package in it."""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> None:
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit(f"Error: This job requires Python 3.12 or later, not {sys.version.split()[0]}.")
    archive_path = Path(__file__).absolute().parent
    try:
        with zipfile.ZipFile(archive_path) as archive:
            directory = Path(f"{archive_path.stem}-{json.loads(archive.read('job.json'))['id']}").absolute()
            if not directory.exists():
                with tempfile.TemporaryDirectory(dir=".") as temporary_directory:
                    archive.extractall(Path(temporary_directory, "job"))
                    Path(temporary_directory, "job").rename(directory)
    except (zipfile.BadZipFile, OSError) as error:
        sys.exit(f"Error: {archive_path} cannot be unpacked: {error}")
    output_path = Path(f"{archive_path.stem}-runs.zip").absolute()
    os.chdir(directory)
    sys.path[0] = str(directory / "lib")
    from semibreve.offline import job

    job.main(output_path)


if __name__ == "__main__":
    main()
