"""Choosing a machine: against a brute-force search, on small tables, and from the providers."""

import csv
import json
import random
import re
import time

import pytest
from support import shared_data

from farside.catalog.choice import KINDS, Wanted, fits
from farside.catalog.machines import custom_shape
from farside.catalog.sources import load
from farside.model.errors import SpecError, TargetError, Unsatisfiable
from farside.model.resources import parse_gpus
from farside.model.spec import parse_options
from farside.model.units import GIB, MIB

REGIONS = {"ec2": ["us-east-1"], "gce": ["us-central1", "europe-west4"]}
RULES = {  # Written apart from the code's: a CPU count that is valid, and the range of memory.
    "custom": lambda n: (n == 1 or n % 2 == 0, 922 * n, 6656 * n),
    "n2-custom": lambda n: (n % (2 if n <= 32 else 4) == 0 and n <= 80, 512 * n, 8192 * n),
    "n2d-custom": lambda n: (n in (2, 4, 8) or n % 16 == 0, 512 * n, 8192 * n),
    "e2-custom": lambda n: (n % 2 == 0 and n <= 32, 512 * n, min(8192 * n, 131072)),
    "n4-custom": lambda n: (n % 2 == 0 and n <= 80, 2048 * n, 8192 * n),
}
SHAPES = {
    prefix: {n: [m for m in range(0, rule(n)[2] + 1, 256) if m >= rule(n)[1]] for n in counts}
    for prefix, rule in RULES.items()
    for counts in [[n for n in range(1, 97) if rule(n)[0]]]
}
EC2 = """\
instance_type,region,vcpus,memory_gib,arch,gpu_vendor,gpu_name,gpu_count,gpu_memory_mib,\
other_accelerator,burstable,ondemand_usd_h,spot_usd_h_est
unknown.large,r,2,8,x86_64,,,0,,,0,,
zero.large,r,2,8,x86_64,,,0,,,0,0,0
t.large,r,2,8,x86_64,,,0,,,1,0.01,
inf.large,r,2,8,x86_64,,,0,,FPGA,0,0.02,
arm.large,r,2,8,arm64,,,0,,,0,0.03,
slice.large,r,4,16,x86_64,NVIDIA,L4,0.5,11444,,0,0.04,
c.large,r,2,4,x86_64,,,0,,,0,0.05,
m.large,r,2,8,x86_64,,,0,,,0,0.1,0.06
amd.xlarge,r,4,16,x86_64,AMD,Radeon Pro V520,1,8192,,0,0.3,
t4.xlarge,r,4,16,x86_64,NVIDIA,T4,1,16384,,0,0.5,
l4.xlarge,r,4,16,x86_64,NVIDIA,L4,1,22888,,0,0.8,0.04
"""


def want(cpus=None, memory=None, gpus=0, **more):
    return Wanted(cpus, memory and int(memory * GIB), parse_gpus(gpus), **more)


def table(name, provider):
    with open(shared_data() / f"{name}.csv") as file:
        return [row for row in csv.DictReader(file) if row["region"] in REGIONS[provider]]


def offered(provider):
    """The rows as (name, region, zones, prices, CPUs, MiB, arch, kind, GPUs, model, sold GiB)."""
    for r in table("ec2" if provider == "ec2" else "gce_machine_types", provider):
        gpus, spot = float(r["gpu_count"]), r.get("spot_usd_h") or r.get("spot_usd_h_est")
        kinds = {k for k in KINDS if r.get(k) == "1" or (k == "fractional_gpu" and 0 < gpus < 1)}
        kinds |= {"other"} if r.get("other_accelerator") else set()
        mib = int(r.get("gpu_memory_mib") or 0)
        sold = {2861: 3, 5722: 6, 11444: 12, 22888: 24, 45776: 48, 183359: 192}.get(mib, mib / 1024)
        sold = sold or float(r.get("gpu_memory_gib") or 0) * min(gpus, 1)
        name, model = (
            r.get("instance_type") or r["machine_type"],
            r.get("gpu_name", r.get("gpu_type")),
        )
        prices = [float(usd or "inf") for usd in (r["ondemand_usd_h"], spot)]
        size = int(r["vcpus"]), float(r["memory_gib"]) * 1024, r["arch"], kinds
        if zones := set(r.get("zones", "any").split()):
            yield name, r["region"], zones, prices, *size, gpus, model, sold


def brute_force(rows, units, cards, w):
    """The lowest price, trying every row, every CPU count of a custom type and every card."""
    need, rows, found = (w.memory / MIB + 512) * 16 / 15, list(rows), [float("inf")]
    for u in units:
        family, prefix = u["family"], f"{u['family']}-custom".removeprefix("n1-")
        cpu, gib = (float(u[f"custom_{'spot_' * w.spot}{p}_usd_h_est"]) for p in ("vcpu", "gib"))
        for n, sizes in SHAPES[prefix].items() if u["zones"] else ():
            if n >= w.cpus and sizes[-1] >= need:
                mib = next(size for size in sizes if size >= need)
                usd, rest = [n * cpu + mib / 1024 * gib] * 2, ("x86_64", set(), 0, "", 0)
                rows.append((f"{family}-", u["region"], u["zones"], usd, n, mib, *rest))

    def serves(count, model, sold):
        words = re.split("[- ]", model.lower())
        return sold * GIB >= (w.gpu_memory or 0) and any(
            max(count, count > 0) >= g.count and g.model.lower() in ("", *words) for g in w.gpus
        )

    for name, _, zones, prices, cpus, mib, arch, kinds, *gpu in rows:
        if cpus >= w.cpus and mib >= need and arch == w.arch and kinds <= w.allow:
            found += [prices[w.spot]] if not w.gpus or serves(*gpu) else []
            for c in cards if w.gpus and name.startswith("n1-") else ():
                small = cpus <= int(c["max_vcpus"]) and mib <= int(c["max_memory_gib"]) * 1024
                card = int(c["gpu_count"]), c["gpu_type"], int(c["gpu_memory_gib"])
                if small and zones.intersection(c["zones"].split()) and serves(*card):
                    usd = c["spot_usd_h" if w.spot else "ondemand_usd_h"]
                    found.append(prices[w.spot] + float(usd or "inf"))
    return min(found) if min(found) <= (w.max_price or 1e9) else None


@pytest.mark.slow
@pytest.mark.parametrize("provider", REGIONS)
def test_a_thousand_choices_equal_a_brute_force_search(provider, tmp_path):
    catalog = load(
        provider, REGIONS[provider], str(tmp_path), folder=str(shared_data()), connect=None
    )
    rows, pick, met = list(offered(provider)), random.Random(7).choice, 0
    units, cards = table("gce_unit_prices", provider), table("gce_n1_gpus", provider)
    for u in units:
        kin = [r[2] for r in rows if r[0].startswith(u["family"] + "-") and r[1] == u["region"]]
        u["zones"] = set().union(*kin)
    for _ in range(500):  # For each provider.
        gpus = pick([0] * 8 + [1, 2, 8, "T4", "l4:2", "V100:4", "A100", "H100:8", ["P4", "A10G"]])
        w = want(
            pick([0.5, 1, 2, 3, 4, 7, 8, 13, 24, 33, 64, 81, 96, 200]),
            pick([0.2, 1, 3.25, 4, 7.5, 16, 29, 64, 119.5, 300, 900]),
            gpus,
            gpu_memory=pick([None, None, 8 * GIB, 24 * GIB, 40 * GIB]) if gpus else None,
            spot=pick([False, True]),
            max_price=pick([None, None, None, 1, 5]),
            arch=pick(["x86_64"] * 6 + ["arm64"]),
            allow=frozenset(kind for kind in KINDS if pick([0, 0, 1])),
        )
        try:
            found = fits(catalog, w)
        except Unsatisfiable:
            found = []
        best = brute_force(rows, units, cards, w)
        assert (found[0].price if found else None) == pytest.approx(best, abs=2e-6), w
        assert [fit.price for fit in found] == sorted(fit.price for fit in found)
        assert all(fit.usable_memory >= w.memory and fit.cpus >= w.cpus for fit in found)
        for prefix, n, mib in (fit.name.rsplit("-", 2) for fit in found if "custom" in fit.name):
            assert int(mib) in SHAPES[prefix][int(n)]
        met += bool(found)
    assert met > 250


def test_custom_shapes_are_rounded_up():
    asked = [(2, 3000), (2, 0), (3, 4096), (4, 3840), (2, 13312), (8, 4096), (2, 13313)]
    names = [custom_shape("n1", cpus, mib * MIB or None).name[7:] for cpus, mib in asked]
    assert names == ["2-3072", "2-8192", "4-4096", "4-3840", "2-13312", "8-7424", "4-13568"]
    assert custom_shape("e2", 2, 129 * GIB) is custom_shape("n1", 97) is None


@pytest.fixture
def small(tmp_path):
    def read(text=EC2, region="r"):
        (tmp_path / "ec2.csv").write_text(text, "utf-8-sig", newline="\r\n")
        return load("ec2", [region], str(tmp_path / "cache"), folder=str(tmp_path), connect=None)

    return read


def test_what_is_chosen(small):
    catalog = small()
    for wanted, name in [
        (want(), "c"),
        (want(2), "m"),
        (want(2, 3.25), "c"),
        (want(2, 4), "m"),
        (want(spot=True), "l4"),
        (want(arch="arm64"), "arm"),
        (want(allow=frozenset(KINDS)), "t"),
        (want(types=("inf.*",)), "inf"),
        (want(2, types=("c.large",)), "c"),
        (want(gpus="all"), "t4"),
        (want(gpus="amd"), "amd"),
        (want(gpus=["L4", "Tesla T4"]), "t4"),
        (want(gpus=1, allow=frozenset(KINDS)), "slice"),
        (want(gpu_memory=17 * GIB), "l4"),
        (want(gpu_memory=24 * GIB), "l4"),
    ]:
        assert fits(catalog, wanted)[0].name.partition(".")[0] == name, wanted
    assert len(fits(catalog, want(gpus=["L4", 1]))) == 2
    for wanted, said in [
        (want(2, 64), r"in r fits: 2 CPUs, 64 GiB of memory.* nearest is amd.xlarge .*14.5 GiB"),
        (want(gpus=1, max_price=0.4), r"max_price \$0.4 .* cheapest is t4.xlarge .* \$0.5 "),
        (want(gpus="A10"), "1 A10 GPU.* The GPUs there: L4, Radeon Pro V520, T4"),
        (want(gpu_memory=25 * GIB), "25 GiB on each GPU.* nearest is l4.xlarge"),
        (want(gpus="T4", spot=True), "t4.xlarge .* without spot"),
        (want(types=("arm.*",)), "arm.large .* on arm64"),
        (want(types=("zero.*", "unknown.*")), "price of .* is not known"),
        (want(types=("absent.*",)), "another type"),
    ]:
        with pytest.raises(Unsatisfiable, match=said):
            fits(catalog, wanted)
    with pytest.raises(SpecError, match="Did you mean 'shared_core'"):
        fits(catalog, want(allow=frozenset(["shared-core"])))


def test_faults_in_a_table_are_placed(small, tmp_path):
    assert len(small().machines) == 11  # It is now cached, which must not hide an edit.
    for old, new, said in [
        ("vcpus", "cpus", "line 1: the column 'vcpus' is missing"),
        ("0.01", "cheap", "line 4: ondemand_usd_h must be a number.* 'cheap'"),
        ("0.02", "nan", "line 5: ondemand_usd_h"),
        ("0.03,", "-1,", "line 6: ondemand_usd_h"),
        ("0.05,", "0.05", "line 8: there are 12 values for 13 columns"),
    ]:
        with pytest.raises(SpecError, match=f"ec2.csv, {said}"):
            small(EC2.replace(old, new))
    with pytest.raises(SpecError, match="no row for the region 'mars'"):
        small(region="mars")
    with pytest.raises(SpecError, match=r"gce_machine_types\.csv cannot be read"):
        load("gce", ["r"], str(tmp_path), folder=str(tmp_path), connect=None)


def test_money_options():
    given = {"spot": "true", "max_price": "$1.50", "budget": 20}
    assert parse_options(given) == {"spot": True, "max_price": 1.5, "budget": 20}
    for bad in (0, "$0.00", -1, "inf", "nan", True, "5 EUR"):
        with pytest.raises(SpecError, match=r"budget: .* above zero"):
            parse_options({"budget": bad})


@pytest.mark.slow
def test_ec2_from_its_apis(tmp_path, monkeypatch):
    moto, boto3 = pytest.importorskip("moto"), pytest.importorskip("boto3")
    from botocore.stub import Stubber

    def page(**prices):
        rates = {
            n.replace("_", "."): {"r": {"pricePerUnit": {"USD": p}}} for n, p in prices.items()
        }
        terms = {name: {"OnDemand": {"t": {"priceDimensions": r}}} for name, r in rates.items()}
        items = [{"product": {"attributes": {"instanceType": n}}, "terms": terms[n]} for n in terms]
        return {"PriceList": list(map(json.dumps, items))}

    def catalog(hours=0):
        monkeypatch.setattr(time, "time", lambda: now + hours * 3600)
        return load("ec2", ["eu-north-1"], str(tmp_path), connect=lambda name, _: clients[name])

    def quote(zone, usd, when):
        row = {"InstanceType": "g6.xlarge", "SpotPrice": usd, "Timestamp": when}
        return {**row, "AvailabilityZone": f"eu-north-1{zone}"}

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    now = time.time()
    with moto.mock_aws():
        session = boto3.Session("dummy", "dummy", region_name="eu-north-1")
        clients = {"ec2": session.client("ec2"), "pricing": session.client("pricing", "us-east-1")}
        with Stubber(clients["pricing"]) as pricing:
            pricing.add_client_error("get_products", "AccessDeniedException")
            with pytest.raises(TargetError, match=r"EC2 prices .*AccessDenied.* `catalog`"):
                catalog()
            first = page(m5_large="0.096", c5_large="0.0000", t3_large="0.08", inf1_xlarge="0.01")
            pricing.add_response("get_products", {**first, "NextToken": "2"})
            pricing.add_response("get_products", page(g6_xlarge="0.8", g6f_large="0.2"))
            assert [fit.name for fit in fits(catalog(), want())] == ["m5.large", "g6.xlarge"]
            (fit,) = fits(catalog(0.5), want(gpu_memory=24 * GIB))
            assert (fit.gpus, fit.gpu_model, fit.zones[0]) == (1, "L4", "eu-north-1a")
            with Stubber(clients["ec2"]) as spot:
                rows = [quote("a", "0.5", 2), quote("a", "0.1", 1), quote("b", "0.3", 1)]
                spot.add_response("describe_spot_price_history", {"SpotPriceHistory": rows})
                found = [(fit.price, *fit.zones) for fit in fits(catalog(2), want(spot=True))]
                assert found == [(0.3, "eu-north-1b"), (0.5, "eu-north-1a")]
                pricing.add_client_error("get_products", "ThrottlingException")
                spot.add_client_error("describe_spot_price_history", "RequestLimitExceeded")
                old = catalog(50)
            assert re.search("Throttling.* 2d2h old.* spot prices .* 2d old", " ".join(old.notes))
            assert old.as_of == time.strftime("%Y-%m-%d", time.gmtime(now))


def test_gce_from_its_apis(tmp_path, monkeypatch):
    discovery = pytest.importorskip("googleapiclient.discovery")
    from googleapiclient.http import HttpMockSequence

    def sku(text, usd, region="r1"):
        rates = [{"unitPrice": {"units": str(int(usd)), "nanos": round(usd % 1 * 1e9)}}]
        return {
            "description": f"{text} running in Americas",
            "category": {"usageType": "Preemptible" if "Spot" in text else "OnDemand"},
            "serviceRegions": [region],
            "pricingInfo": [{"pricingExpression": {"tieredRates": rates}}],
        }

    def machine(name, **more):
        return {"name": name, "guestCpus": 4, "memoryMb": 16384, **more}

    parts = {"N1 Predefined": 0.03, "Custom": 0.04, "G2": 0.02, "N2D AMD": 0, "T2A Arm": 0.01}
    skus = [
        sku(f"{market}{family} Instance {part}", usd * share * size)
        for family, usd in parts.items()
        for market, share in (("", 1), ("Spot Preemptible ", 0.5))
        for part, size in (("Core", 1), ("Ram", 0.1))
    ]
    gpus = [
        sku("Nvidia Tesla T4 GPU", 1.25),
        sku("Nvidia L4 GPU", 2),
        sku("Nvidia L4 GPU", 9, "r2"),
    ]
    gpus += [sku("Nvidia Tesla T4 GPU attached to Spot Preemptible VMs", 0.5)]
    gpus += [sku("Nvidia L4 GPU attached to Spot Preemptible VMs", 3)]  # Too dear to be true.
    gpus += [sku("Nvidia L4 GPU attached to DWS Defined Duration VMs", 7)]
    l4 = [{"guestAcceleratorType": "nvidia-l4", "guestAcceleratorCount": 1}]
    types = [machine("n1-standard-4"), machine("g2-standard-4", accelerators=l4)]
    types += [machine("n2d-standard-4"), machine("t2a-standard-4"), machine("x9-standard-4")]
    types += [machine("n1-old-4", deprecated={"state": "OBSOLETE"})]
    pages = [
        {"skus": skus, "nextPageToken": "more"},
        {"skus": gpus},
        {"items": {"zones/r1-b": {"machineTypes": types}, "zones/r1-c": {}}, "nextPageToken": "2"},
        {"items": {f"zones/{zone}": {"machineTypes": types[:1]} for zone in ("r1-a", "r2-a")}},
        {"items": {"zones/r1-a": {"acceleratorTypes": [{"name": "nvidia-tesla-t4"}]}}},
    ]
    http = HttpMockSequence([({"status": "200"}, json.dumps(page)) for page in pages])
    monkeypatch.setenv("NO_GCE_CHECK", "true")

    def connect(api, version):
        return discovery.build(api, version, http=http, static_discovery=True)

    def choose(**wishes):
        catalog = load("gce", ["r1"], str(tmp_path), connect=connect, project="lab")
        return [(f.name, f.price, f.attached, *f.zones) for f in fits(catalog, want(4, **wishes))]

    assert choose() == [
        ("n1-standard-4", 0.168, None, "r1-a", "r1-b"),
        ("custom-4-16384", 0.224, None, "r1-a", "r1-b"),
        ("g2-standard-4", 2.112, None, "r1-b"),
    ]
    assert "pageToken=more" in http.request_sequence[1][0]
    assert choose(gpus=1, spot=True)[0] == ("n1-standard-4", 0.584, "nvidia-tesla-t4", "r1-a")
    assert "g2-standard-4" not in dict(fit[:2] for fit in choose(spot=True))
    assert choose(arch="arm64") == [("t2a-standard-4", 0.056, None, "r1-b")]
    assert choose(types=("custom-6-24576",))[0][:2] == ("custom-6-24576", 0.336)
    next(tmp_path.iterdir()).write_text("torn")
    with pytest.raises(TargetError, match="GCE prices could not be fetched"):
        choose()
