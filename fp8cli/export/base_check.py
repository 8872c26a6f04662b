"""Checks that an adapter is merged into the weights that it was trained on."""

import json
import logging

import transformers

from fp8cli.errors import Fp8Error, first_and_count
from fp8cli.export.source import Source
from fp8cli.hf.folder.run_record import record_in
from fp8cli.hf.weights.fingerprints import BASE_CHECKSUMS, stored_fingerprint, tensor_checksums

log = logging.getLogger(__name__)


def require_same_base(source: Source, only_warn: bool) -> None:
    if not source.adapter:
        return
    record = record_in(source.adapter.folder)
    if BASE_CHECKSUMS in source.adapter.metadata:
        difference = _difference(source, source.adapter.metadata[BASE_CHECKSUMS])
    elif "model_fingerprint" in record:  # An adapter from a release that recorded no checksums.
        is_same = stored_fingerprint(source.outline, source.weights) == record["model_fingerprint"]
        difference = None if is_same else "the fingerprint in its run.json differs"
        # The fingerprint follows the order of the model's names, which transformers changes between releases.
        only_warn |= record.get("versions", {}).get("transformers") != transformers.__version__
    else:
        log.info("The adapter does not record its base's weights, so %s cannot be checked against them.", source.base)
        return
    if not difference:
        return
    problem = f"{source.base} does not match the model that {source.adapter.folder} was trained on: {difference}"
    if not only_warn:
        raise Fp8Error(f"{problem}. Name that model with --base, or add --allow-different-base to merge all the same.")
    log.warning("%s. Merging all the same.", problem)


def _difference(source: Source, metadata: str) -> str | None:
    """A copy that was saved again may lack some tensors, such as a tied head, so those that both have are compared."""
    try:
        recorded = dict(json.loads(metadata))
    except (ValueError, TypeError, RecursionError):
        return "the adapter's record of it is damaged"
    found = tensor_checksums(source.weights, source.outline.base_model_prefix)
    shared = sorted(found.keys() & recorded.keys())
    if changed := [key for key in shared if found[key] != recorded[key]]:
        return f"the values of {first_and_count(changed)} differ"
    return "most of its tensors have other names" if 2 * len(shared) < min(len(found), len(recorded)) else None
