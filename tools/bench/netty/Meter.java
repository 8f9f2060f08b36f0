import java.util.Arrays;
import java.util.Locale;

/** A closed-loop meter. Its warm-up is WARMUP seconds and two passes over the working set. */
final class Meter {
  private final Workload work;
  private final long warmUntil;

  /** Nanoseconds, in 128 buckets per power of two. */
  private final long[] histogram = new long[64 * 128];

  private long start;
  private long elapsed;
  private long ops;
  private boolean timing;

  Meter(Workload work) {
    this.work = work;
    double warmUp = Double.parseDouble(System.getenv().getOrDefault("WARMUP", "8"));
    warmUntil = System.nanoTime() + (long) (warmUp * 1e9);
  }

  boolean isOver() {
    return elapsed > 0;
  }

  void record(long issued, long now) {
    if (isOver()) {
      return;
    }
    long nanos = Math.max(128, now - issued);
    int shift = 56 - Long.numberOfLeadingZeros(nanos);
    histogram[shift * 128 + (int) (nanos >> shift) - 128]++;
    ops++;
    if (!timing && now >= warmUntil && ops >= 2L * work.blocks) {
      timing = true;
      start = now;
      ops = 0;
      Arrays.fill(histogram, 0);
    } else if (timing && now - start >= work.seconds * 1e9) {
      elapsed = now - start;
    }
  }

  void print(int size) {
    double rate = ops * 1e9 / elapsed;
    System.out.printf(
        Locale.ROOT,
        "netty %s %d %d %.1f %.1f %.1f %.1f%n",
        work.op, size, work.depth, rate, rate * size / 1e6, micros(.5), micros(.99));
  }

  private double micros(double quantile) {
    int bucket = 0;
    long seen = histogram[0];
    while (seen < Math.ceil(ops * quantile)) {
      seen += histogram[++bucket];
    }
    return (bucket % 128 + 128.5) * (1L << (bucket / 128)) / 1e3;
  }
}
