import java.util.concurrent.Semaphore;
import java.util.stream.IntStream;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.ExternalBlockStoreClient;

/** Times Spark's own client, with four reducers in flight on its one connection. */
final class SparkReducers implements BlockFetchingListener {
  private final ExternalBlockStoreClient client =
      new ExternalBlockStoreClient(SparkService.CONF, null, false, 5000);
  private final Semaphore room = new Semaphore(0);

  /** Takes the port, the maps and the reducers. Prints blocks per second, and all blocks. */
  public static void main(String[] arguments) throws InterruptedException {
    int[] numbers = IntStream.range(0, 3).map(at -> Integer.parseInt(arguments[at])).toArray();
    SparkReducers reducers = new SparkReducers();
    reducers.client.init("app");
    long warmUp = reducers.fetchFor(5, numbers[0], numbers[1], numbers[2]);
    long start = System.nanoTime();
    long blocks = reducers.fetchFor(2, numbers[0], numbers[1], numbers[2]);
    System.out.println(blocks * 1e9 / (System.nanoTime() - start) + " " + (warmUp + blocks));
    System.exit(0);
  }

  private long fetchFor(int seconds, int port, int maps, int reducers) throws InterruptedException {
    long count = 0;
    room.release(4 * maps);
    for (long end = System.nanoTime() + seconds * 1_000_000_000L; System.nanoTime() < end; ) {
      long reducer = count++ % reducers;
      room.acquire(maps);
      String[] names = IntStream.range(0, maps).mapToObj(map -> "shuffle_0_" + map + "_" + reducer)
          .toArray(String[]::new);
      client.fetchBlocks("127.0.0.1", port, "1", names, this, null);
    }
    room.acquire(4 * maps);
    return count * maps;
  }

  @Override
  public void onBlockFetchSuccess(String name, ManagedBuffer data) {
    room.release();
  }

  @Override
  public void onBlockFetchFailure(String name, Throwable cause) {
    cause.printStackTrace();
    System.exit(1);
  }
}
