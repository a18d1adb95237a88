"""The public services that have names, and where they are."""

import os
import re
from typing import Literal, NamedTuple

from aurora_jax.errors import UserError

_GOOGLE = "https://storage.googleapis.com"
_WEATHERBENCH = f"{_GOOGLE}/weatherbench2/datasets"


class Service(NamedTuple):
    kind: Literal["zarr", "ifs", "ens", "gfs"]
    address: str
    summary: str


SERVICES = {
    "ecmwf-open-data": Service("ifs", "google", "IFS, four runs a day, up to today"),
    "ecmwf-open-data-ens": Service("ens", "google", "the 50 perturbed members of IFS ENS, up to today"),
    "gfs": Service(
        "gfs", "https://noaa-gfs-bdp-pds.s3.amazonaws.com", "NOAA's GFS, four runs a day, up to today"
    ),
    "arco-era5": Service(
        "zarr",
        f"{_GOOGLE}/gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3",
        "ERA5, hourly, from 1940 to about a week ago",
    ),
    "weatherbench2-era5": Service(
        "zarr",
        f"{_WEATHERBENCH}/era5/1959-2023_01_10-wb13-6h-1440x721_with_derived_variables.zarr",
        "ERA5, six-hourly, 1959 to 2022",
    ),
    "weatherbench2-era5-hourly": Service(
        "zarr",
        f"{_WEATHERBENCH}/era5/1959-2023_01_10-full_37-1h-0p25deg-chunk-1.zarr",
        "ERA5, hourly, 1959 to 2022",
    ),
    "weatherbench2-hres-t0": Service(
        "zarr", f"{_WEATHERBENCH}/hres_t0/2016-2022-6h-1440x721.zarr", "hour 0 of IFS HRES, 2016 to 2022"
    ),
    "weatherbench2-hres": Service(
        "zarr", f"{_WEATHERBENCH}/hres/2016-2022-0012-1440x721.zarr", "IFS HRES forecasts, 2016 to 2022"
    ),
    "weatherbench2-ifs-ens": Service(
        "zarr", f"{_WEATHERBENCH}/ifs_ens/2018-2022-1440x721.zarr", "IFS ENS forecasts, 2018 to 2022"
    ),
    "weatherbench2-climatology": Service(
        "zarr",
        f"{_WEATHERBENCH}/era5-hourly-climatology/1990-2019_6h_1440x721.zarr",
        "ERA5's 1990 to 2019 mean by hour and day of the year",
    ),
}

_COARSE = {"240x121": ("_with_poles", "1.5°"), "64x32": ("", "5.625°")}
SERVICES |= {
    f"{name}-{size}": Service(
        "zarr",
        re.sub(
            r"1440x721\w*", f"{size}_equiangular{poles}_conservative", service.address.replace("wb13-", "")
        ),
        f"the same as {name} at {spacing}",
    )
    for name, service in SERVICES.items()
    if "1440x721" in service.address
    for size, (poles, spacing) in _COARSE.items()
}


def find_service(text: str) -> tuple[str, Service] | None:
    """The service that `NAME` or `NAME@ADDRESS` means, at the address that the user has chosen for it."""
    typed, _, address = text.strip().partition("@")
    name = re.sub(r"^wb2-", "weatherbench2-", typed.lower().replace("_", "-")).replace(
        "opendata", "open-data"
    )
    if name not in SERVICES:
        return None
    service = SERVICES[name]
    address = address or os.environ.get(f"AURORA_JAX_{name.upper().replace('-', '_')}_URL") or service.address
    mirrors = ("google", "aws", "ecmwf") if service.kind in ("ifs", "ens") else ()
    if service.kind != "zarr" and address not in mirrors and not address.startswith(("http://", "https://")):
        choices = f", or one of {', '.join(mirrors)}" if mirrors else ""
        raise UserError(f"The address of {name} must begin with https:// or http://{choices}.")
    return name, service._replace(address=address)
