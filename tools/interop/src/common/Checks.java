import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.CompletionException;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.apache.spark.storage.StorageLevel;
import scala.collection.JavaConversions;

/** Spark and blockwire, each as the other's client. The first failure ends the run. */
final class Checks {
  private static final int LARGE = 100 << 20;
  private static final List<Integer> NUMBERS =
      IntStream.range(0, 50_000).boxed().collect(Collectors.toList());

  private final JavaSparkContext context;
  private final Transport spark;
  private final BlockManager sparkStore = SparkEnv.get().blockManager();
  private final Blockwire blockwire;
  private final InetSocketAddress node;
  private final String dialect = System.getProperty("dialect");

  Checks(JavaSparkContext context, Transport spark, Blockwire blockwire) throws IOException {
    this.context = context;
    this.spark = spark;
    this.blockwire = blockwire;
    node = blockwire.serve();
  }

  void run() throws Exception {
    sparkAsClient("one block", blocks("a", 1, 1000));
    sparkAsClient("a batch of 50", blocks("b", 50, 70_000));
    sparkAsClient("100 MiB", blocks("c", 1, LARGE));
    sparkMissesBlock();
    commandAsClient("one block", "test_d", 1000);
    commandAsClient("100 MiB", "test_e", LARGE);
    libraryAsClient(blocks("f", 50, 70_000));

    cacheAndFetch(StorageLevel.MEMORY_ONLY_SER(), spark.port());
    passed("blockwire fetches a partition that a Spark job cached");
    spark.register(node);
    cacheAndFetch(StorageLevel.MEMORY_ONLY_SER_2(), node.getPort());
    passed("a Spark job replicates a partition to blockwire");

    conform();
  }

  private void sparkAsClient(String what, Map<String, byte[]> blocks) {
    spark.put(node, blocks, StorageLevel.MEMORY_AND_DISK_SER()).join();
    Map<String, ByteBuffer> fetched = spark.get(node, blocks.keySet()).join();
    blocks.forEach((name, data) ->
        require(ByteBuffer.wrap(data).equals(fetched.get(name)), name + " came back changed"));
    passed("Spark puts to and gets from blockwire: " + what);
  }

  private void sparkMissesBlock() {
    boolean failed = false;
    try {
      require(spark.get(node, Collections.singleton("test_absent")).join().isEmpty(),
          "Spark got a block that nobody put");
    } catch (CompletionException e) {
      require(e.getMessage().contains("remote error"), "no error ack, but " + e);
      failed = true;
    }
    require(failed == dialect.equals("1.1"), "a missing block is an error in dialect 1.1 only");
    passed("Spark learns that blockwire lacks a block");
  }

  private void commandAsClient(String what, String name, int size) throws Exception {
    byte[] data = content(name, size);
    Path file = Files.write(Files.createTempFile("block", null), data);
    blockwire.run("blockwire", "put", "--node", address(spark.port()), "--dialect", dialect,
        name, file.toString());
    requireInSpark(name, data);
    require(ByteBuffer.wrap(data).equals(fetch(spark.port(), name)), name + " came back changed");
    passed("blockwire puts to and gets from Spark: " + what);
  }

  private void libraryAsClient(Map<String, byte[]> blocks) throws Exception {
    Path directory = Files.createTempDirectory("blocks");
    for (Map.Entry<String, byte[]> block : blocks.entrySet()) {
      Files.write(directory.resolve(block.getKey()), block.getValue());
    }
    blockwire.run("examples/interop-batch", address(spark.port()), dialect, directory.toString());
    blocks.forEach(this::requireInSpark);
    passed("blockwire puts to and gets from Spark: a batch of 50, and one that Spark lacks");
  }

  private void requireInSpark(String name, byte[] data) {
    require(ByteBuffer.wrap(data).equals(sparkStore.getLocalBytes(BlockId.apply(name)).get()),
        "Spark holds other bytes for " + name);
  }

  /** Runs a job, fetches its partition from a port, and has Spark decode those bytes. */
  private void cacheAndFetch(StorageLevel level, int port) throws Exception {
    JavaRDD<Integer> squares = context.parallelize(NUMBERS, 1).map(n -> n * n).persist(level);
    squares.count();
    String name = "rdd_" + squares.id() + "_0";
    List<Object> values = new ArrayList<>();
    JavaConversions.asJavaIterator(sparkStore.dataDeserialize(
        BlockId.apply(name), fetch(port, name), SparkEnv.get().serializer()))
        .forEachRemaining(values::add);
    require(values.equals(NUMBERS.stream().map(n -> n * n).collect(Collectors.toList())),
        name + " holds other values than the job computed");
  }

  private void conform() throws Exception {
    byte[] output =
        blockwire.run("blockwire", "conform", "--node", address(spark.port()), "--heavy");
    String[] lines = new String(output, StandardCharsets.UTF_8).split("\n");
    require(lines[0].contains("dialect " + dialect), "the suite began with: " + lines[0]);
    passed("Spark keeps every MUST rule: " + lines[lines.length - 1]);
  }

  private ByteBuffer fetch(int port, String name) throws Exception {
    return ByteBuffer.wrap(
        blockwire.run("blockwire", "get", "--node", address(port), "--dialect", dialect, name));
  }

  private static Map<String, byte[]> blocks(String prefix, int count, int size) {
    Map<String, byte[]> blocks = new LinkedHashMap<>();
    for (int index = 0; index < count; index++) {
      String name = "test_" + prefix + index;
      blocks.put(name, content(name, size));
    }
    return blocks;
  }

  private static byte[] content(String name, int size) {
    byte[] data = new byte[size];
    new Random(name.hashCode()).nextBytes(data);
    return data;
  }

  private static String address(int port) {
    return Driver.LOOPBACK + ":" + port;
  }

  private static void require(boolean holds, String otherwise) {
    if (!holds) {
      throw new AssertionError(otherwise);
    }
  }

  private static void passed(String check) {
    System.out.println("  ok  " + check);
  }
}
