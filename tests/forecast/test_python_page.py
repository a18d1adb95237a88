"""The examples in docs/python.md run, and do what the page says."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from tests.forecast.small import T2M

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_examples(folder, analysis, tmp_path, monkeypatch, capsys, quick_compiles):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/v1.5-ens").symlink_to(folder)
    analysis.to_netcdf("era5.nc")
    page = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)), page)

    model, forecast = page["model"], page["forecast"][T2M][0]
    location, scale = model.statistics["2t"]
    np.testing.assert_allclose(page["members"], (forecast - location) / scale, atol=1e-4)
    assert len(pd.read_csv("oslo.csv")) == 16 and page["score"] > 0
    lead, mean = capsys.readouterr().out.splitlines()[0].rsplit(" ", 1)
    assert lead == "86400 seconds" and abs(float(mean) - forecast[0, -1].mean()) < 1e-3

    # The gradient against central differences, along itself, through the compiled rollout of the page.
    gradient = np.asarray(page["sensitivity"])
    state = model.normalisation(model.inputs).normalise(page["fields"])[None]
    nudge = 0.01 * gradient / np.linalg.norm(gradient)
    ensemble = jax.jit(jax.vmap(page["temperature"], (None, None, 0)))
    more, less = (ensemble(page["weights"], state + n, page["keys"])[0, -1, 3, 5] for n in (nudge, -nudge))
    np.testing.assert_allclose((more - less) / 0.02, np.linalg.norm(gradient), rtol=0.03)
