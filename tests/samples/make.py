"""Pickles the samples of `stored.py` with the kerngrad that is installed, and checks that it loads them.

At a release, run this in `tests/` and commit the archive: `python -m samples.make samples/0.1.0.zip`.
"""

import io
import pickle
import sys
import zipfile

import torch
from samples.stored import SAMPLES

with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
    for name, sample in SAMPLES.items():
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            try:
                pickled = pickle.dumps(sample.make(), protocol)
            except (TypeError, RecursionError) as error:
                print(f"{name} cannot be pickled with protocol {protocol}: {error}")
                continue
            sample.check(pickle.loads(pickled))
            archive.writestr(f"{name}.{protocol}.pickle", pickled)
    torch.save(SAMPLES["HashGrids"].make(), saved := io.BytesIO())
    archive.writestr("HashGrids.pt", saved.getvalue())
