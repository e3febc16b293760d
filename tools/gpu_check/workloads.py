"""What is measured on an engine that has started: speeds, step times and a profile of kernels."""

import statistics
import time
from collections import Counter
from functools import cached_property

from torch.profiler import DeviceType, ProfilerActivity, profile

from gpu_check.card import Card
from gpu_check.engines import ENDLESS, decoding, generate, random_prompts
from gpu_check.figures import attempt, report
from llm_engine.bench.limits import DeviceLimits
from llm_engine.bench.workload import EngineWorkload, WorkloadRun
from llm_engine.engine import Engine
from llm_proto.sampling import SamplingParams

_SHOWN_KERNELS = 12


class Workloads:
    """Measures an engine. A rehearsal has tiny sizes, under the names of the real ones."""

    def __init__(self, card: Card, engine: Engine) -> None:
        self.card, self.engine = card, engine
        self._workload = EngineWorkload(engine, seed=0)

    @cached_property
    def _limits(self) -> DeviceLimits:
        limits = self._workload.limits()
        rates = limits.bytes_per_second / 1e9, limits.flops_per_second / 1e12
        report("limits", gigabytes_per_second=rates[0], teraflops=rates[1])
        return limits

    def stream(self) -> None:
        with attempt(name := "one stream"):
            length, new = self.card.size((32, 256), (2, 2))
            params = SamplingParams(max_tokens=new)
            _, *runs = (self._workload.run(1, length, params) for _ in range(self.card.size(3, 2)))
            self._report_speed(name, runs, new)

    def batch(self, count: int, length: int, new: int) -> None:
        with attempt(name := f"{count:,} requests of {length:,} in and {new:,} out"):
            count, length, new = self.card.size((count, length, new), (3, 2, 2))
            run = self._workload.run(count, length, SamplingParams(max_tokens=new))
            self._report_speed(name, [run], count * new)

    def steps(self, count: int, length: int = 128) -> None:
        with attempt(name := f"a decode step of {count:,} after {length:,} tokens"):
            count, length, wanted = self.card.size((count, length, 20), (min(count, 2), 2, 1))
            steps = self._workload.decode(count, length, ENDLESS, wanted)
            if len(steps) < wanted:
                raise RuntimeError(f"the requests ran together for only {len(steps)} steps")
            seconds, size, flops = map(statistics.median, zip(*steps, strict=True))
            least = max(size / self._limits.bytes_per_second, flops / self._limits.flops_per_second)
            report(name, milliseconds=1000 * seconds, limit_share=least / seconds)

    def long_context(self) -> None:
        """Times a long prompt, a short turn after it, and its decode among short requests."""
        long, short, turn, others, steps = self.card.size(
            (32768, 256, 32, 31, 20), (32, 2, 3, 2, 1)
        )
        (prompt,) = random_prompts(self.engine, [long + turn], seed=0)
        for name, tokens in {"32k tokens": prompt[:long], "32 more after those": prompt}.items():
            with attempt(name := f"the first token of {name}"):
                start = time.perf_counter()
                (reply,) = generate(self.engine, [tokens], [SamplingParams(max_tokens=1)])
                seconds = time.perf_counter() - start
                report(name, milliseconds=1000 * seconds, cached_tokens=reply.cached_tokens)
        for name, lengths in {
            "alone": [long],
            "among 31 of 256": [short] * others + [long],
        }.items():
            with attempt(name := f"a decode step of 32k, {name}"), decoding(self.engine, lengths):
                start = time.perf_counter()
                for _ in range(steps):
                    self.engine.step()
                report(name, milliseconds=1000 * (time.perf_counter() - start) / steps)

    def profile(self, count: int) -> None:
        """Profiles a decode step. Do it last: the profiler stays on, and slows later launches."""
        with attempt(name := f"kernels of a decode step of {count:,}"):
            count, length, steps = self.card.size((count, 128, 4), (min(count, 2), 2, 1))
            with decoding(self.engine, [length] * count):
                times, launches = self._profile(steps)
            report(
                name,
                launches=launches // steps,
                microseconds=round(times.total() / steps),
                longest={k: round(t / steps) for k, t in times.most_common(_SHOWN_KERNELS)},
            )

    def _profile(self, steps: int) -> tuple[Counter[str], int]:
        """Microseconds by kernel, and the launches. An emulated card's are torch's CPU ops."""
        activity, device = self.card.size(
            (ProfilerActivity.CUDA, DeviceType.CUDA), (ProfilerActivity.CPU, DeviceType.CPU)
        )
        self.card.driver.synchronize()
        with profile(activities=[activity]) as profiler:
            for _ in range(steps):
                self.engine.step()
            self.card.driver.synchronize()
        events = [event for event in profiler.events() or () if event.device_type == device]
        if not events:
            raise RuntimeError("the profiler saw no kernel")
        times: Counter[str] = Counter()
        for event in events:
            times[event.name[:48]] += event.time_range.elapsed_us()
        return times, len(events)

    def _report_speed(self, name: str, runs: list[WorkloadRun], tokens_each: int) -> None:
        seconds = sum(run.seconds for run in runs)
        report(
            name,
            output_tokens_per_second=tokens_each * len(runs) / seconds,
            limit_share=sum(run.least_seconds(self._limits) for run in runs) / seconds,
            seconds=seconds,
        )
