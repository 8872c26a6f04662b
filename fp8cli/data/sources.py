"""Finds and reads what `--data` names: a file, a folder, a glob or a dataset on the Hub."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fp8cli.data.examples import Document
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.readers.arrow_tables import read_hub, read_parquet
from fp8cli.data.readers.csv_files import read_csv
from fp8cli.data.readers.json_files import read_json
from fp8cli.data.readers.json_tables import unwrap_tables
from fp8cli.data.readers.records import Record
from fp8cli.data.readers.text_files import stream_document
from fp8cli.data.report import DataReport
from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_FORMATS |= {".txt": "text", ".md": "text"}
_KNOWN = f"{', '.join(_FORMATS)}, or one of these with .gz"
_HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}")
# These files of a dataset's folder are not data.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\..*)?", re.IGNORECASE)


class DataSource:
    """The files or Hub dataset that `spec` names. A folder or a glob leaves out the files of `held_out`."""

    def __init__(
        self, spec: Path, weight: float = 1.0, held_out: Sequence["DataSource"] = (), is_held_out: bool = False
    ) -> None:
        self.name, self.weight, self.is_held_out = str(spec), weight, is_held_out
        self.files: Sequence[Path] = () if is_on_the_hub(spec) else _find_files(spec)
        eval_files = {path.resolve() for source in held_out for path in source.files}
        kept = [path for path in self.files if path.resolve() not in eval_files]
        if 0 < len(kept) < len(self.files):
            log.info("%s: not training on the %d files that --eval-data names.", spec, len(self.files) - len(kept))
            self.files = kept

    def contents(self, layouts: LayoutDetector, report: DataReport) -> Iterator[Document | Iterator[Record]]:
        """Yield each file's text, or its records. Nothing is read before it is asked for."""
        if not self.files:
            yield read_hub(self.name, self.is_held_out)
        for path in self.files:
            if (kind := format_of(path)) == "text":
                layouts.accept_plain_text(str(path), report)
                yield Document(str(path), stream_document(path))
            elif kind == "json":
                yield unwrap_tables(path, read_json(path), layouts, report)
            else:
                yield read_csv(path, layouts, report) if kind == "csv" else read_parquet(path, layouts)


def is_on_the_hub(spec: Path) -> bool:
    """Return whether `spec` names a Hub dataset. If its first part exists locally, it is taken as a mistyped path."""
    return bool(_HUB_DATASET.fullmatch(str(spec))) and not format_of(spec) and not Path(spec.parts[0]).exists()


def format_of(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _find_files(spec: Path) -> list[Path]:
    if spec.exists() and not spec.is_dir():
        if not format_of(spec):
            raise Fp8Error(f"Cannot tell the format of {spec}. Give it a name that ends in {_KNOWN}.")
        return [spec]
    if not spec.exists() and not re.search(r"[*?[]", str(spec)):
        raise Fp8Error(f"Cannot read {spec}: No such file or directory. Check the path.")
    matches = [spec] if spec.exists() else _glob(str(spec))
    found = sorted({path for match in matches for path in _files_under(match)})
    files = [path for path in found if format_of(path) and not _ABOUT_THE_DATA.fullmatch(path.name)]
    if not files:
        raise Fp8Error(f"{spec} has no data files. Their names must end in {_KNOWN}.")
    if others := sorted(set(found) - set(files)):
        log.warning("%s: %d of %d files are not read as data, such as %s.", spec, len(others), len(found), others[0])
    return files


def _files_under(path: Path) -> list[Path]:
    return [entry for entry in _glob(f"{glob.escape(str(path))}/**") if not entry.is_dir()] if path.is_dir() else [path]


def _glob(pattern: str) -> list[Path]:
    return [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207 (skips hidden files)
