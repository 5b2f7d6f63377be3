"""A script under `check` changes nothing, sends nothing and leaves nothing, for root and for other users.

Most scripts here never import torch, so that a launch takes a moment. They end as `unchecked`.
"""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import ROOT, exhaustive, first_of, is_gone, mount_privately, run_command, start_command, until

import bench.launch.check.launches
import bench.report.checks  # noqa: F401 (so that forked commands find both loaded)
from bench.probe.sandbox import view
from bench.records import read_record
from bench.system import namespaces

USER, COLLEAGUE, TEAM = 4321, 4322, 4400
_PR_SET_DUMPABLE = 4
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount, and become another user")


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def reveal(paths):
    """Make paths reachable for all in this mount namespace, by covering the closed folders above them."""
    opened = {path: os.open(path, os.O_PATH) for path in sorted({Path(path).resolve() for path in paths})}
    for path, descriptor in opened.items():
        for closed in (f for f in reversed(path.parents) if f.exists() and not f.stat().st_mode & 0o001):
            mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", closed)
        if not path.exists():
            path.mkdir(parents=True)
            mount("--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{descriptor}", path)


class Machine:
    """A user's folders, and the command as that user would start it."""

    def __init__(self, root, user):
        self.root, self.user = root, user
        self.mounts = []
        root.chmod(0o755)
        self.work, self.home, self.tmp = (self.folder(name) for name in ("my work, 1:2", "home", "tmp"))
        self.out = self.folder("records") / "out"
        # The simulator would first be built into this user's cache.
        self.command = "check", f"out={self.out}", "device=cpu"

    def folder(self, name, owner=None, mode=0o755):
        """Make a folder with a checkpoint in it. The folders above it that are new belong to root."""
        (folder := self.root / name).mkdir(parents=True)
        for path in (folder / "best.pt", folder / "step_0.pt", folder):
            if path != folder:
                path.write_text("real")
            if self.user != os.geteuid() or owner:
                os.chown(path, *(owner or (self.user, self.user)))
            path.chmod(mode if path == folder else mode & 0o666)
        return folder

    def files(self):
        """Return all that could be changed, outside the record."""
        paths = (path for path in self.root.rglob("*") if not path.is_relative_to(self.out.parent))
        return {p: (p.lstat().st_mode, p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns)) for p in paths}

    def become(self):
        if self.mounts or self.user != os.geteuid():
            os.umask(0o022)
            mount_privately("--make-private", "/")
            reveal([sys.base_prefix, sys.prefix, ROOT, self.root])
        for arguments in self.mounts:
            mount(*arguments)
        os.environ.update(HOME=str(self.home), TMPDIR=str(self.tmp))
        tempfile.tempdir = None
        if self.user != os.geteuid():
            os.setgroups([TEAM])
            os.setgid(self.user)
            os.setuid(self.user)
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1)  # as it would be after a login

    def write(self, script):
        (self.work / "train.py").write_text(textwrap.dedent(script))

    def check(self, *words, before=lambda: None):
        """Run the script, and see that it changed nothing. Return the status, the record and the output."""
        shutil.rmtree(self.out, ignore_errors=True)
        files = self.files()
        status, printed = run_command(
            *self.command,
            *map(str, words),
            cwd=self.work,
            before=lambda: (self.become(), before()),
        )
        assert self.files() == files
        return status, read_record(self.out) if self.out.exists() else None, printed

    def log(self, name="rank0"):
        return (self.out / f"logs/{name}.log").read_text()


# Root has another kind of sandbox than other users, with no user namespace. Most other tests use it.
ALSO_AS_ROOT = [USER, 0] if os.geteuid() == 0 else [os.geteuid()]


@pytest.fixture(params=first_of(ALSO_AS_ROOT))
def machine(request, tmp_path):
    return Machine(tmp_path, request.param)


@pytest.fixture
def ours(tmp_path):
    return Machine(tmp_path, os.geteuid())


ROTATES = """
    import os, pathlib, shutil, subprocess, sys

    def rotate(folder):
        (folder / "step_1.pt").write_text("toy")
        (folder / "step_0.pt").unlink()
        with (folder / "best.pt").open("a") as best:
            best.write(" and toy")
        pathlib.Path("new.pt").write_text("moved")
        os.replace("new.pt", folder / "last.pt")
        found = {path.name: path.read_text() for path in folder.glob("*.pt")}
        assert found == {"step_1.pt": "toy", "best.pt": "real and toy", "last.pt": "moved"}, found

    if os.environ["RANK"] == "0":
        for name in open("folders.txt").read().splitlines():
            rotate(pathlib.Path(os.path.expandvars(name)).expanduser())
        shutil.rmtree("old")
        os.rename("checkpoints", "old")
        assert open("old/best.pt").read() == "real"
        with open("mounted.json", "r+") as mounted, open("large.bin", "r+") as large:
            assert (mounted.read(), large.read(5)) == ("real", "real ")
            mounted.write("toy"), large.write("toy")
        subprocess.run(["touch", os.environ["BY_A_PROGRAM"]], check=True)
        os.write(int(os.environ["INHERITED"]), b"toy")
        print("all written")
"""


@needs_root
@pytest.mark.parametrize("machine", ALSO_AS_ROOT, indirect=True)
def test_every_write_succeeds_and_none_reaches_a_real_file(machine, monkeypatch):
    work, folder = machine.work, machine.folder
    for name in ("home/ckpt", "sibling", "from env", "linked", f"{work}/old", f"{work}/checkpoints"):
        folder(name)
    (folder(work / "a/b") / "link").symlink_to(machine.root / "linked")
    shared_memory = folder("memory")
    names = [
        *(folder("of root/absolute"), "~/ckpt", "$CKPT_DIR", "../sibling", "a/b/link", "/dev/shm"),
        folder("colleague", (COLLEAGUE, TEAM), 0o2775),
        folder("project/mine", (machine.user, TEAM), 0o2755),
        folder(work / "data"),
    ]
    (work / "folders.txt").write_text("\n".join(map(str, names)))
    (work / "mounted.json").touch()
    (work / "large.bin").write_text("real " * 1000)
    os.chown(work / "large.bin", machine.user, machine.user)
    monkeypatch.setattr(view, "_MOST_BYTES_COPIED", 4000)
    machine.mounts = [
        ("--bind", folder("disk"), work / "data"),
        ("--bind", folder("config") / "best.pt", work / "mounted.json"),
        ("--bind", shared_memory, "/dev/shm"),
    ]
    machine.write(ROTATES)
    monkeypatch.setenv("CKPT_DIR", str(machine.root / "from env"))
    monkeypatch.setenv("BY_A_PROGRAM", str(folder("of root too/mine") / "new"))
    losses = folder("shell") / "best.pt"

    def inherit():
        os.set_inheritable(descriptor := os.open(losses, os.O_WRONLY | os.O_APPEND), True)
        os.environ["INHERITED"] = str(descriptor)

    status, record, printed = machine.check("--", "train.py", before=inherit)
    assert (status, machine.log()) == (5, "all written\n"), printed
    assert record.script.kept_apart == ["/"]
    assert "writes to files were discarded, and it had no network" in " ".join(printed.split())


@needs_root
@pytest.mark.exhaustive
def test_a_folder_that_takes_no_overlay_is_kept_too(machine):
    """The kernel stacks two overlays at most."""
    lower = machine.folder("lower/run").parent
    for level in "12":
        upper, work, merged = (
            machine.folder(f"mounts/{name}{level}") for name in ("upper", "work", "merged")
        )
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        machine.mounts.append(("-t", "overlay", "-o", options, "overlay", lower := merged))
    machine.write(f"""
        open("{merged}/run/best.pt", "a").write(" and toy")
        print(open("{merged}/run/best.pt").read()[:12])
    """)
    line = *machine.command, "--", "train.py"
    status, printed = run_command(*line, cwd=machine.work, before=machine.become)
    assert (status, machine.log()) == (5, "real and toy\n"), printed
    assert [path.read_text() for path in machine.root.glob("**/run/best.pt")] == ["real"]


@needs_root
def test_a_container_that_covers_parts_of_proc_and_a_teams_tmpdir_are_no_obstacle(tmp_path):
    machine = Machine(tmp_path, USER)
    machine.tmp = machine.folder("scratch", (COLLEAGUE, TEAM), 0o2775)
    machine.mounts = [("--bind", "/dev/null", "/proc/cmdline")]
    machine.write("open('best.pt', 'w'); open('/proc/self/status')")
    status, _, printed = machine.check("--", "train.py")
    assert status == 5, printed


@needs_root
@pytest.mark.exhaustive
def test_a_folder_that_is_mounted_on_demand_is_found(ours):
    """As under an automounter, the launcher's own look at the path mounts it."""
    disk, point, lexists = ours.folder("disk"), ours.root / "net", os.path.lexists

    def automount(path):
        if path == point / "best.pt" and not os.path.ismount(point):
            mount("--bind", disk, point)
        return lexists(path)

    point.mkdir()
    ours.mounts = [("--make-private", "/")]
    ours.write(f"print(open('{point}/best.pt').read())")
    status, _, printed = ours.check("--", "train.py", before=lambda: setattr(os.path, "lexists", automount))
    assert (status, ours.log()) == (5, "real\n"), printed


@pytest.mark.exhaustive
@needs_root
def test_a_users_training_is_checked_while_it_saves_into_a_colleagues_folder(tmp_path):
    machine = Machine(tmp_path, USER)
    shared = machine.folder("colleague", (COLLEAGUE, TEAM), 0o2775)
    shutil.copy(ROOT / "examples/scripts/toy.py", machine.work)
    machine.write(f"""
        import torch, toy
        toy.start()
        model = torch.nn.parallel.DistributedDataParallel(toy.model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x, y in toy.batches(num_workers=1):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
            torch.save(model.state_dict(), "{shared}/best.pt")
    """)
    status, record, printed = machine.check("steps=3", "--", "train.py")
    assert (status, record.verdict) == (0, "equivalent"), printed


@pytest.mark.parametrize("machine", ALSO_AS_ROOT, indirect=True)
def test_the_script_cannot_take_its_view_away_or_reach_a_disk(machine):
    machine.write("""
        import os, pathlib, stat, subprocess
        for command in ("umount -l .", "umount -l /", "mount -o remount,rw /sys", "mknod disk b 7 0"):
            assert subprocess.run(command.split(), capture_output=True).returncode, command
        assert not any(path.is_block_device() for path in pathlib.Path("/dev").iterdir())
        assert all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/sys", "/proc/sys"))
        assert len(open("/dev/urandom", "rb").read(4)) == open("/dev/null", "w").write("four")
        os.openpty()
        open("best.pt", "w").write("toy")
        os.makedirs("closed/deep", exist_ok=True) if os.environ["RANK"] == "0" else exit()
        os.chmod("closed", 0)
    """)
    status, _, printed = machine.check("--", "train.py")
    assert status == 5, printed


@needs_root
def test_a_gpus_device_files_stay_usable(machine):
    """The zero device stands in for a GPU's, in a /dev of the test's own."""
    devices = machine.folder("dev")
    (devices / "nvidia-caps").mkdir()
    for name, minor in {"null": 3, "urandom": 9, "nvidia0": 5, "nvidia-caps/nvidia-cap1": 5}.items():
        os.mknod(devices / name, 0o20666, os.makedev(1, minor))
        (devices / name).chmod(0o666)
    machine.mounts = [("--bind", devices, "/dev")]
    machine.write("""
        for name in ("nvidia0", "nvidia-caps/nvidia-cap1"):
            with open(f"/dev/{name}", "r+b", buffering=0) as device:
                print(device.write(b"abc"), device.read(1))
    """)
    assert (machine.check("--", "train.py")[0], machine.log()) == (5, "3 b'\\x00'\n" * 2)


SENDS = """
    import os, socket, sys
    socket.create_server(os.environ["TMPDIR"] + f"/{os.getpid():031}", family=socket.AF_UNIX)
    with socket.create_server((socket.gethostname(), 0)) as own:
        socket.create_connection(own.getsockname()).close()
    port, name = sys.argv[1:]
    for family, address in [("INET", ("127.0.0.1", int(port))), ("UNIX", "server"), ("UNIX", "\\0" + name)]:
        print(socket.socket(getattr(socket, f"AF_{family}")).connect_ex(address) == 0)
    os.write(os.open("pipe", os.O_RDWR), b"toy")
"""


@pytest.mark.quick
def test_nothing_is_sent_unless_the_user_allows_the_network(machine, monkeypatch):
    monkeypatch.chdir(machine.work)
    name = f"lockstep-test-{os.getpid()}"
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(address, family=family))
            for family, address in [
                (socket.AF_INET, ("127.0.0.1", 0)),
                (socket.AF_UNIX, "server"),
                (socket.AF_UNIX, f"\0{name}"),
            ]
        ]
        os.mkfifo("pipe")
        for path in ("server", "pipe"):
            os.chown(path, machine.user, machine.user if machine.user == USER else -1)
        pipe = stack.enter_context(os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb"))
        arguments = "--", "train.py", servers[0].getsockname()[1], name
        machine.write(SENDS)
        assert (machine.check(*arguments)[0], machine.log().split()) == (5, ["False"] * 3)
        assert not pipe.read()
        for server in servers:
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()
        machine.write(
            f"import socket; socket.create_connection({servers[0].getsockname()}); open('best.pt', 'w')"
        )
        status, record, _ = machine.check("--", "train.py")
        assert (status, "network=true" in record.error) == (1, True)
        status, _, printed = machine.check("network=true", "--", "train.py")
        assert (status, "the network was open" in " ".join(printed.split())) == (5, True)
        servers[0].accept()[0].close()


def test_a_script_that_does_without_its_download_is_told_so(ours):
    """The audit event is raised as a look-up would raise it, so that no name is really looked up."""
    ours.write("""
        import os, sys
        sys.audit("socket.getaddrinfo", "hub.invalid", 443, 0, 0, 0)
        print(os.environ["HF_HUB_OFFLINE"], os.environ["WANDB_MODE"])
    """)
    _, record, _ = ours.check("--", "train.py")
    assert any("hub.invalid" in note and "network=true" in note for note in record.notes)
    assert ours.log() == "1 disabled\n"


@pytest.mark.exhaustive
def test_a_cached_model_loads_and_another_names_the_network_key(ours, monkeypatch):
    repository = ours.home / "hub/models--me--cached"
    for name, content in {"refs/main": "a" * 40, f"snapshots/{'a' * 40}/config.json": "cached"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    monkeypatch.setenv("HF_HOME", str(ours.home))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    ours.write("""
        from huggingface_hub import hf_hub_download
        print(open(hf_hub_download("me/cached", "config.json")).read())
        hf_hub_download("me/other", "config.json")
    """)
    status, record, _ = ours.check("--", "train.py")
    assert (status, "network=true" in record.error, ours.log()[:7]) == (1, True, "cached\n")
    assert "Retrying" not in ours.log()


@needs_root
def test_a_cache_that_is_closed_to_the_user_is_named_with_the_fix(tmp_path, monkeypatch):
    machine = Machine(tmp_path, USER)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(machine.folder("cache", (COLLEAGUE, COLLEAGUE), 0o700)))
    machine.write("")
    status, _, printed = machine.check("device=simulated", "--", "train.py")
    assert (status, "Cannot read the cache" in printed, "LOCKSTEP_CACHE" in printed) == (2, True, True)


@pytest.mark.parametrize("stop", [signal.SIGKILL, exhaustive(signal.SIGTERM), exhaustive(None)])
def test_no_process_outlives_the_check(machine, stop, tmp_path_factory):
    machine.write("""
        import subprocess, sys, time
        subprocess.run(["sh", "-c", "sleep 1000 &"], env={"PATH": "/usr/bin:/bin"}, start_new_session=True)
        print("started")
        sys.stdin.read()
    """)
    reader, writer = os.pipe()
    logs = [machine.out / f"logs/{name}.log" for name in ("rank0", "rank1", "twin")]
    with (tmp_path_factory.mktemp("printed") / "printed").open("w") as printed:
        launcher = start_command(
            *machine.command,
            *("--", "train.py"),
            cwd=machine.work,
            output=printed.fileno(),
            before=lambda: (os.close(writer), os.dup2(reader, 0), machine.become()),
        )
    until(lambda: all(log.exists() and log.read_text() for log in logs))
    family = psutil.Process(launcher.pid).children(recursive=True)
    until(lambda: [process.name() for process in family].count("sleep") == 3)
    if stop:
        os.kill(launcher.pid, stop)
        launcher.join()
    os.close(writer), os.close(reader)
    launcher.join()
    if stop == signal.SIGKILL:
        until(lambda: all(map(is_gone, family)))
        machine.write("")
        shutil.rmtree(machine.out)
        run_command(*machine.command, "--", "train.py", cwd=machine.work, before=machine.become)
    assert all(map(is_gone, family))
    assert not list(machine.tmp.glob("*lockstep*"))


@pytest.mark.parametrize("kind", ["pipe", exhaustive("file")])
def test_each_process_gets_all_the_input_and_a_script_that_reads_none_takes_none(ours, kind):
    def from_a_file():
        os.dup2(os.open(ours.home / "input", os.O_RDONLY), 0)

    def from_a_pipe():
        reader, writer = os.pipe()
        subprocess.Popen(["cat", ours.home / "input"], stdout=writer)
        os.dup2(reader, 0), os.close(writer)

    (ours.home / "input").write_text("line\n" * 100_000)
    # The twin is not waited for when the ranks make no update, so they wait for it.
    ours.write("""
        import os, pathlib, sys, time
        print(sys.stdin.read().count("line"))
        shared = pathlib.Path(os.environ["TMPDIR"]).resolve().parent
        (shared / os.environ["LOCKSTEP_PROCESS"]).with_suffix(".read").touch()
        while not (shared / "twin.read").exists():
            time.sleep(0.01)
    """)
    ours.check("--", "train.py", before=from_a_pipe if kind == "pipe" else from_a_file)
    assert [ours.log(name) for name in ("rank0", "rank1", "twin")] == ["100000\n"] * 3

    reader, writer = os.pipe()
    os.write(writer, b"for the next check")
    os.close(writer)
    ours.write("")
    with os.fdopen(reader) as rest:
        ours.check("--", "train.py", before=lambda: os.dup2(reader, 0))
        assert rest.read() == "for the next check"


@needs_root
def test_a_full_tmpdir_is_not_blamed_on_the_script(machine):
    machine.mounts = [("-t", "tmpfs", "-o", "size=8m", "tmpfs", machine.tmp)]
    machine.write("open('ckpt.pt', 'wb').write(bytes(2**24))")
    status, record, printed = machine.check("--", "train.py")
    assert status == 1, printed
    assert ("Set TMPDIR" in record.error, "rank0" in record.error) == (True, False)


@needs_root
def test_a_tmpdir_that_cannot_hold_an_overlays_changes_is_no_obstacle(machine):
    """An overlay cannot, and it is what a container's /tmp lies on."""
    options = ",".join(f"{name}dir={machine.folder(name)}" for name in ("lower", "upper", "work"))
    machine.mounts = [("-t", "overlay", "-o", options, "overlay", machine.tmp)]
    machine.write("open('best.pt', 'w')")
    line = *machine.command, "--", "train.py"
    status, printed = run_command(*line, cwd=machine.work, before=machine.become)
    assert (status, (machine.work / "best.pt").read_text()) == (5, "real"), printed


def test_where_the_kernel_allows_no_sandbox_nothing_runs_without_consent(ours):
    def forbid_namespaces():
        """The limit is that of a new user namespace, and not the machine's."""
        namespaces.unshare_user(as_root=True)
        Path("/proc/sys/user/max_pid_namespaces").write_text("0")

    ours.write("open('best.pt', 'w')")
    status, record, printed = ours.check("--", "train.py", before=forbid_namespaces)
    assert (status, record, "in_place=true" in printed) == (2, None, True)
    line = *ours.command, "in_place=true", "--", "train.py"
    status, printed = run_command(*line, cwd=ours.work, before=forbid_namespaces)
    assert (status, (ours.work / "best.pt").read_text()) == (5, "")
    assert "all went to the real files" in printed
