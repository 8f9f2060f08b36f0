import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.Collections;
import java.util.Locale;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.LongStream;
import org.apache.spark.storage.StorageLevel;

/** Times another Spark's block manager: `client OP SIZE DEPTH SECONDS`. */
final class Benchmark {
  private static final int WORKING_SET_BYTES = 256 << 20;
  private static final int MAX_BLOCKS = 4096;

  private final Transport spark;
  private final InetSocketAddress server;
  private final String op;
  private final int size;
  private final int depth;
  private final double seconds;
  private final byte[][] blocks;
  private final AtomicLong nextNumber = new AtomicLong();

  Benchmark(Transport spark, InetSocketAddress server, String[] args) {
    this.spark = spark;
    this.server = server;
    op = args[1];
    size = Integer.parseInt(args[2]);
    depth = Integer.parseInt(args[3]);
    seconds = Double.parseDouble(args[4]);
    blocks = new byte[Math.max(1, Math.min(MAX_BLOCKS, WORKING_SET_BYTES / size))][size];
    for (int index = 0; index < blocks.length; index++) {
      new Random(index).nextBytes(blocks[index]);
    }
  }

  /** Prints the peer, op, size, depth, ops/s, MB/s, and the median and 99th percentile in us. */
  void run() {
    while (nextNumber.get() < blocks.length) {
      put(nextNumber.getAndIncrement()).join();
    }
    new Phase(Double.parseDouble(System.getenv().getOrDefault("WARMUP", "8"))).finished.join();
    long start = System.nanoTime();
    long[] latencies = new Phase(seconds).finished.join().sorted().toArray();
    double rate = latencies.length * 1e9 / (System.nanoTime() - start);
    readBack();
    System.out.printf(Locale.ROOT, "spark-nio %s %d %d %.1f %.1f %.1f %.1f%n", op, size, depth,
        rate, rate * size / 1e6, microseconds(latencies, 0.5), microseconds(latencies, 0.99));
  }

  private static double microseconds(long[] sorted, double quantile) {
    return sorted[(int) Math.ceil(sorted.length * quantile) - 1] / 1e3;
  }

  private void readBack() {
    long number = op.equals("put") ? nextNumber.getAndIncrement() : 0;
    if (op.equals("put")) {
      put(number).join();
    }
    if (!get(number).join().equals(ByteBuffer.wrap(block(number)))) {
      throw new IllegalStateException("a block came back with other bytes");
    }
  }

  private byte[] block(long number) {
    return blocks[(int) (number % blocks.length)];
  }

  /** Spark skips a put of a name that it holds, so each put has a new name. */
  private CompletableFuture<?> put(long number) {
    StorageLevel level =
        op.equals("getdisk") ? StorageLevel.DISK_ONLY() : StorageLevel.MEMORY_ONLY_SER();
    return spark.put(server, Collections.singletonMap("test_" + number, block(number)), level);
  }

  /** Checks the length and both ends, which costs the same at any size. */
  private CompletableFuture<ByteBuffer> get(long number) {
    String name = "test_" + number;
    return spark.get(server, Collections.singleton(name)).thenApply(found -> {
      ByteBuffer got = found.get(name);
      ByteBuffer want = ByteBuffer.wrap(block(number));
      if (got == null || got.remaining() != size || got.getLong(0) != want.getLong(0)
          || got.getLong(size - Long.BYTES) != want.getLong(size - Long.BYTES)) {
        throw new IllegalStateException("wrong or missing block " + name);
      }
      return got;
    });
  }

  /** Keeps DEPTH requests in flight for a time. Each completion issues the next request. */
  private final class Phase {
    final CompletableFuture<LongStream> finished = new CompletableFuture<>();
    private final LongStream.Builder latencies = LongStream.builder();
    private final AtomicInteger inFlight = new AtomicInteger(depth);
    private final long end;

    Phase(double duration) {
      end = System.nanoTime() + (long) (duration * 1e9);
      for (int slot = 0; slot < depth; slot++) {
        issue();
      }
    }

    private void issue() {
      long issued = System.nanoTime();
      long number = nextNumber.getAndIncrement();
      CompletableFuture<?> request = op.equals("put") ? put(number) : get(number % blocks.length);
      request.thenRun(() -> complete(issued)).exceptionally(failure -> {
        finished.completeExceptionally(failure);
        return null;
      });
    }

    private void complete(long issued) {
      long now = System.nanoTime();
      synchronized (latencies) {
        latencies.add(now - issued);
      }
      if (now < end) {
        issue();
      } else if (inFlight.decrementAndGet() == 0) {
        finished.complete(latencies.build());
      }
    }
  }
}
