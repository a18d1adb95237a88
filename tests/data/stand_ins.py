"""A server on loopback that plays the public services: real GRIB and Zarr bytes under the real paths."""

import http.server
import json
import re
import threading

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.model.variants import V1_5
from tests.data.weather import GRID, HOURS, dataset, expected, message, truth

GRAVITY = 9.80665
CLOUDS = tuple(map(Channel, ("lcc", "mcc", "hcc")))


def land(grid=GRID):
    return np.broadcast_to((grid.lon >= 30) & (grid.lon < 120), grid.shape)


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`, logs each request, and misbehaves as `faults` says: {end of a path: [fault, ...]}."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.faults, self.log = {}, {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """A client that hangs up on a bad reply is doing its job."""

    def serve_folder(self, folder, under):
        for path in folder.rglob("*"):
            if path.is_file():
                self.files[f"{under}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()

    def asked(self, pattern):
        return [entry for entry in self.log if re.search(pattern, entry[0])]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, span = self.path[1:].partition("?")[0], self.headers.get("Range")
        self.server.log.append((path, span))
        waiting = next((faults for end, faults in self.server.faults.items() if path.endswith(end)), None)
        fault = waiting.pop(0) if waiting else None
        body, status, headers = self.server.files.get(path), 200, {}
        if body is None or isinstance(fault, int):
            body, status = b"no", fault or 404
            headers = {"Retry-After": "7"} if fault == 429 else {}
        elif span and fault != "ignore range":
            first, last = span.removeprefix("bytes=").split("-")
            start = int(first) if first else len(body) - int(last)
            part = body[start : int(last) + 1 if first and last else None]
            headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(body)}"}
            body, status = part, 206
        body = {"short": body[:-9], "garbage": b"<html>".ljust(len(body))}.get(fault, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body) + 9 * (fault == "hang up")}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")
        self.close_connection |= fault == "hang up"


def _ecmwf_fields(channels, time, member, grid, height):
    """For each channel that IFS has: its line of the index, its GRIB keys, and its values as stored."""
    for channel in channels:
        name, level = channel
        line, keys = {"param": name, "levtype": "sfc"}, {"shortName": name}
        if name == "ci":
            values = np.where(land(grid), np.nan, truth(Channel("sithick"), time, member, grid))
            yield {"param": "sithick", "levtype": "sfc"}, {"shortName": "sithick"}, values
            continue
        values = truth(channel, time, member, grid)
        if level:
            if name == "z" and height:
                name, values = "gh", values / GRAVITY
            line = {"param": name, "levtype": "pl", "levelist": str(level)}
            keys = {"typeOfLevel": "isobaricInhPa", "level": level, "shortName": name}
        elif name in ("stl1", "swvl1"):
            name = {"stl1": "sot", "swvl1": "vsw"}[name]
            for layer in (2, 1):
                keys = {
                    "shortName": name,
                    "typeOfLevel": "soilLayer",
                    "topLevel": layer - 1,
                    "bottomLevel": layer,
                }
                yield (
                    {"param": name, "levtype": "sol", "levelist": str(layer)},
                    keys,
                    values + (layer - 1) / 9,
                )
            continue
        elif name == "scaled_sd":
            line, keys = {"param": "sd", "levtype": "sfc"}, {"paramId": 141}
        elif name == "tcc":
            keys = {"paramId": 164}
        elif channel in CLOUDS:  # AIFS, in percent: one layer under a code that says so, and two that do not.
            keys, values = {"paramId": {"lcc": 3073, "mcc": 187, "hcc": 188}[name]}, values * 100
        yield line, keys, values


def ecmwf_step(
    run, channels, lead=0, model="ifs", stream="oper", members=(None,), west=180, height=True, grid=GRID
):
    """The GRIB file and index of one step, by path."""
    start, kind = np.datetime64(run, "s").item(), "ef" if stream == "enfo" else "fc"
    stem = f"{start:%Y%m%d}/{start:%H}z/{model}/0p25/{stream}/{start:%Y%m%d%H%M%S}-{lead}h-{stream}-{kind}"
    content, lines = bytearray(), []
    for member in members:
        for line, keys, values in _ecmwf_fields(channels, run + lead * HOURS, member or 0, grid, height):
            packed = message(keys, values, run, lead, member, west, grid=grid)
            line |= {"date": f"{start:%Y%m%d}", "time": f"{start:%H%M}", "step": str(lead), "stream": stream}
            line |= {"type": "pf", "number": str(member)} if member else {"type": "fc"}
            lines.append(json.dumps(line | {"_offset": len(content), "_length": len(packed)}))
            content += packed
    return {f"{stem}.grib2": bytes(content), f"{stem}.index": "\n".join(lines[::-1]).encode() + b"\n"}


def open_data(run, channels=V1_5.inputs, stream="oper", **more):
    """All that gives the state at `run`: hour 0 of IFS, and hour 6 of the AIFS run before."""
    own = [channel for channel in channels if channel not in CLOUDS]
    files = ecmwf_step(run, [*own, Channel("lsm"), Channel("z")], stream=stream, **more)
    return files | ecmwf_step(run - 6 * HOURS, CLOUDS, 6, model="aifs-single", **more)


def after_recipe(channels, times, member=0, grid=GRID):
    """What open data should read as."""
    ice = [np.where(land(grid), 0, (truth(Channel("sithick"), t, 0, grid) / 0.5).clip(max=1)) for t in times]
    return np.array(
        [
            [
                cover if c.name == "ci" else truth(c, time, 0 if c in CLOUDS else member, grid)
                for c in channels
            ]
            for time, cover in zip(times, ice, strict=True)
        ]
    )


# NCEP's name and level, WMO's discipline, category and number, the type and value of the level, and a factor.
_GFS = {
    "2t": ("TMP:2 m above ground", (0, 0, 0), (103, 2), 1),
    "2d": ("DPT:2 m above ground", (0, 0, 6), (103, 2), 1),
    "10u": ("UGRD:10 m above ground", (0, 2, 2), (103, 10), 1),
    "10v": ("VGRD:10 m above ground", (0, 2, 3), (103, 10), 1),
    "100u": ("UGRD:100 m above ground", (0, 2, 2), (103, 100), 1),
    "100v": ("VGRD:100 m above ground", (0, 2, 3), (103, 100), 1),
    "msl": ("PRMSL:mean sea level", (0, 3, 1), (101, 0), 1),
    "sp": ("PRES:surface", (0, 3, 0), (1, 0), 1),
    "tcwv": ("PWAT:entire atmosphere (considered as a single layer)", (0, 1, 3), (200, 0), 1),
    "tcc": ("TCDC:entire atmosphere", (0, 6, 1), (10, 0), 100),
    "lcc": ("LCDC:low cloud layer", (0, 6, 3), (214, 0), 100),
    "mcc": ("MCDC:middle cloud layer", (0, 6, 4), (224, 0), 100),
    "hcc": ("HCDC:high cloud layer", (0, 6, 5), (234, 0), 100),
    "skt": ("TMP:surface", (0, 0, 0), (1, 0), 1),
    "stl1": ("TSOIL:0-0.1 m below ground", (2, 0, 2), (106, 0), 1),
    "swvl1": ("SOILW:0-0.1 m below ground", (2, 0, 192), (106, 0), 1),
    "ci": ("ICEC:surface", (10, 2, 0), (1, 0), 1),
    "scaled_sd": ("WEASD:surface", (0, 1, 13), (1, 0), 1000),
    "lsm": ("LAND:surface", (2, 0, 0), (1, 0), 1),
    "z": ("HGT:surface", (0, 3, 5), (1, 0), 1 / GRAVITY),
}
_GFS_LEVELS = {"z": "z", "u": "10u", "v": "10v", "t": "2t"}
GFS_LAND_ONLY = ("stl1", "swvl1", "scaled_sd")


def gfs(run, channels=V1_5.inputs, folder="/atmos", grid=GRID):
    start = np.datetime64(run, "s").item()
    content, lines = bytearray(), []
    for number, channel in enumerate([Channel("lsm"), Channel("z"), *channels], 1):
        if channel.level:
            label, codes, _, factor = _GFS.get(_GFS_LEVELS.get(channel.name), ("SPFH:", (0, 1, 0), None, 1))
            label, surface = f"{label.split(':')[0]}:{channel.level} mb", (100, channel.level * 100)
        else:
            label, codes, surface, factor = _GFS[channel.name]
        keys = {"deleteLocalDefinition": 1, "centre": 7, "localTablesVersion": 1}
        keys |= dict(zip(("discipline", "parameterCategory", "parameterNumber"), codes, strict=True))
        for end, (kind, scale, value) in {
            "First": (surface[0], 0, surface[1]),
            "Second": (106, 1, 1),
        }.items():
            if end == "First" or surface[0] == 106:
                keys[f"typeOf{end}FixedSurface"] = kind
                keys |= {f"scaleFactorOf{end}FixedSurface": scale, f"scaledValueOf{end}FixedSurface": value}
        values = truth(channel, run, 0, grid) * factor
        values = np.where(land(grid), values, np.nan) if channel.name in GFS_LAND_ONLY else values
        lines.append(f"{number}:{len(content)}:d={start:%Y%m%d%H}:{label}:anl:\n")
        content += message(keys, values, run, grid=grid)
    path = f"gfs.{start:%Y%m%d}/{start:%H}{folder}/gfs.t{start:%H}z.pgrb2.0p25.f000"
    return {path: bytes(content), f"{path}.idx": "".join(lines).encode()}


def gfs_filled(channels, times):
    """What GFS should read as: at sea, no snow, and soil that is dry and as warm as the surface."""
    fields, sea = expected(channels, times), ~land()
    for name in GFS_LAND_ONLY:
        filling = expected([Channel("skt")], times)[:, 0, sea] if name == "stl1" else 0
        fields[:, channels.index(Channel(name)), sea] = filling
    return fields


ARCO = "gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3"


def arco(server, folder, day, channels=V1_5.inputs, blank=(), grid=GRID):
    """One day on an axis that runs past it at both ends, with a level to spare. Gives the source's name."""
    axis = np.datetime64(day, "s") + np.arange(-6, 30, 6) * HOURS
    spare = [Channel(channel.name, 550) for channel in channels if channel.level and channel.name == "u"]
    data = dataset([*channels, *spare[:1], Channel("lsm"), Channel("z")], axis, grid=grid)
    if "sea_ice_cover" in data:
        data["sea_ice_cover"] = data.sea_ice_cover.where(~land(grid))
    data = data.where(data.time.isin(axis[1:-1]) & ~data.time.isin(np.array(blank, "datetime64[s]")))
    data.attrs = {"valid_time_start": day, "valid_time_stop": "2000-01-01", "valid_time_stop_era5t": day}
    encoding = {name: {"chunks": (1, *field.shape[1:])} for name, field in data.items()}
    data.to_zarr(folder, zarr_format=2, encoding=encoding | {"time": {"units": "hours since 1900-01-01"}})
    server.serve_folder(folder, ARCO)
    return f"arco-era5@{server.url}/{ARCO}"
