import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Map;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;

/** What both sides know. There is one connection, so all state stays on one event loop. */
final class Workload {
  /** In the mixed test, this id names the 1 KiB block that is timed beside the large ones. */
  static final int SMALL = -1;

  final String op;
  final int size;
  final int depth;
  final int blocks;
  final double seconds;
  final TransportConf conf =
      new TransportConf(
          "shuffle",
          new MapConfigProvider(
              Map.of(
                  "spark.shuffle.io.mode", "EPOLL",
                  "spark.shuffle.io.serverThreads", "1",
                  "spark.shuffle.io.clientThreads", "1")));

  /** Buffers are recycled, as malloc does for the Rust peers: no zeroing and no collection. */
  final ArrayDeque<ByteBuffer> pool = new ArrayDeque<>();

  private Workload(String[] args) {
    op = args[1];
    size = Integer.parseInt(args[2]);
    depth = Integer.parseInt(args[3]);
    seconds = Double.parseDouble(args[4]);
    blocks = Math.max(1, Math.min(4096, (256 << 20) / size));
  }

  /** Usage: server|client get|put|getdisk|mixed SIZE DEPTH SECONDS. */
  public static void main(String[] args) {
    try {
      Workload workload = new Workload(args);
      if (args[0].equals("server")) {
        new Server(workload).run();
      } else {
        new Client(workload).run();
      }
    } catch (Throwable failure) {
      die(failure);
    }
  }

  static void die(Throwable failure) {
    failure.printStackTrace();
    Runtime.getRuntime().halt(1);
  }

  static long stamp(ByteBuffer block, int at) {
    return block.order(ByteOrder.LITTLE_ENDIAN).getLong(block.position() + at);
  }

  ByteBuffer take() {
    return pool.isEmpty() ? ByteBuffer.allocateDirect(size) : pool.pop().clear();
  }

  int sizeOf(int id) {
    return id == SMALL ? 1024 : size;
  }

  /** Pseudo-random bytes with the id in the first and last eight. */
  ByteBuffer block(int id) {
    ByteBuffer block = ByteBuffer.allocateDirect(sizeOf(id)).order(ByteOrder.LITTLE_ENDIAN);
    long state = id + 1;
    for (int at = 0; at + 8 <= sizeOf(id); at += 8) {
      state = state * 6364136223846793005L + 1442695040888963407L;
      block.putLong(at, state);
    }
    return block.putLong(0, id).putLong(sizeOf(id) - 8, id);
  }

  ByteBuffer[] workingSet() {
    ByteBuffer[] set = new ByteBuffer[blocks];
    Arrays.setAll(set, this::block);
    return set;
  }
}
