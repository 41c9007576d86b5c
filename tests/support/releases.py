"""What earlier releases left in a database."""

import hashlib
import json

from batchyard.store.tables import models, workers
from sqlalchemy import delete, select, update

_FIRST_FACTS = """kind revision dtype backend max_length vocab_size template_hash encoder_decoder
    stop_token_ids sampling_defaults output_size normalized prompts default_prompt_name
    pool_prompt lower_case"""


def first_release_revision(folder):
    """For a folder whose only subfolders are its modules."""
    suffixes = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py")
    paths = sorted(path for path in folder.rglob("*") if path.suffix in suffixes)
    digests = (path.name.encode() + hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:40]


def record_as_first_release(database, name, **facts):
    """Leave a model only the facts that 0.1.0 knew, and no worker, as the migration does."""
    with database.write() as connection:
        info = connection.scalar(select(models.c.info).where(models.c.name == name))
        known = {fact: info[fact] for fact in _FIRST_FACTS.split()} | facts
        fingerprint = hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]
        connection.execute(delete(workers).where(workers.c.model == name))
        connection.execute(
            update(models).where(models.c.name == name).values(info=known, fingerprint=fingerprint)
        )
