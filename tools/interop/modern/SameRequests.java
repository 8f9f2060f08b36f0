import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.net.Socket;
import java.net.SocketTimeoutException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.function.Supplier;
import java.util.stream.Stream;
import java.util.zip.Adler32;
import org.apache.spark.network.shuffle.ExecutorDiskUtils;
import org.apache.spark.network.shuffle.protocol.BlockTransferMessage;
import org.apache.spark.network.shuffle.protocol.DiagnoseCorruption;
import org.apache.spark.network.shuffle.protocol.ExecutorShuffleInfo;
import org.apache.spark.network.shuffle.protocol.FetchShuffleBlocks;
import org.apache.spark.network.shuffle.protocol.FinalizeShuffleMerge;
import org.apache.spark.network.shuffle.protocol.GetLocalDirsForExecutors;
import org.apache.spark.network.shuffle.protocol.OpenBlocks;
import org.apache.spark.network.shuffle.protocol.RegisterExecutor;
import org.apache.spark.network.shuffle.protocol.RemoveBlocks;

/** The same seeded requests, good and bad, go to Spark's service and to ours. */
final class SameRequests {
  private static final int REQUESTS = 3000;
  private static final int MAPS = 20;
  private static final int REDUCERS = 12;

  private final Random random = new Random(1);
  private final Path root;
  private final int port;
  private final String[] dirs;
  private final long[][] checksums = new long[MAPS][REDUCERS];
  private Socket socket;

  private SameRequests(Path root, int port) throws IOException {
    this.root = root;
    this.port = port;
    dirs = new String[] {root + "/blockmgr-a", root + "/deeper/blockmgr-b"};
    for (int map = 0; map < MAPS; map++) {
      writeOutput(map);
      write("rdd_1_" + map, block());
    }
    String manager = "org.apache.spark.shuffle.sort.SortShuffleManager";
    Jobs.require(ask(new RegisterExecutor("app", "1", new ExecutorShuffleInfo(dirs, 64, manager)))
        .equals("reply "), "the registration has failed");
  }

  public static void main(String[] arguments) throws Exception {
    Path root = Files.createTempDirectory("root");
    int port = new Service(arguments[0], root, List.of()).port();
    SameRequests ours = new SameRequests(root.resolve("ours"), port);
    SameRequests spark = new SameRequests(root.resolve("java"), SparkService.start());
    Map<String, Integer> outcomes = new TreeMap<>();
    for (int count = 0; count < REQUESTS; count++) {
      BlockTransferMessage request = spark.nextRequest();
      String expected = spark.ask(request);
      String found = ours.ask(ours.nextRequest());
      Jobs.require(found.equals(expected), request + "\nSpark: " + expected + "\nours: " + found);
      outcomes.merge(expected.replaceAll("^(reply).*|.* (?=[a-z-]+$)", "$1"), 1, Integer::sum);
    }
    Jobs.require(outcomes.size() >= 4, "too few kinds of outcome: " + outcomes);
    Jobs.passed(REQUESTS + " requests have the same bytes and outcomes: " + outcomes);
    System.exit(0);
  }

  private BlockTransferMessage nextRequest() {
    String app = rarely() ? "other" : "app";
    String executor = rarely() ? "2" : "1";
    int shuffle = rarely() ? 1 : 0;
    boolean isBatch = random.nextBoolean();
    long[] maps = Stream.generate(this::map).limit(1 + random.nextInt(4)).mapToLong(map -> map)
        .toArray();
    int reducer = random.nextInt(REDUCERS);
    return switch (random.nextInt(100) / 7) {
      case 0 -> new OpenBlocks(app, executor, names(() -> "shuffle_0_" + map() + "_" + reducer()));
      case 1 -> new OpenBlocks(app, executor, names(() -> "rdd_1_" + map()));
      case 2 -> new OpenBlocks(app, executor, new String[] {oneOf("x", "rdd_1", "shuffle_0_a_1")});
      case 3 -> new GetLocalDirsForExecutors(app, new String[] {executor});
      case 4 -> new DiagnoseCorruption(app, executor, shuffle, maps[0], reducer,
          checksums[(int) maps[0] % MAPS][reducer] + random.nextInt(2), oneOf("ADLER32", "MD5"));
      case 5 -> new FinalizeShuffleMerge(app, 0, 0, 0);
      case 14 -> new RemoveBlocks(app, executor, names(() -> "rdd_1_" + (10 + map())));
      default -> new FetchShuffleBlocks(app, executor, shuffle, maps, Arrays.stream(maps)
          .mapToObj(map -> reducers(isBatch)).toArray(int[][]::new), isBatch);
    };
  }

  /** What a client would learn. Of a failure, that is only how it came. */
  private String ask(BlockTransferMessage request) throws IOException {
    byte[] body = request.toByteBuffer().array();
    boolean isStreamed = random.nextBoolean();
    body = rarely() ? Arrays.copyOf(body, 1 + random.nextInt(5)) : body;
    StringBuilder outcome = new StringBuilder();
    try {
      ByteBuffer reply = exchange(frame(3).putLong(7).putInt(body.length).put(body));
      if (reply.get() == 5) {
        return "rpc-failure";
      } else if (reply.position(13).remaining() == 0 || reply.get() != 3) {
        String hex = HexFormat.of().formatHex(reply.array(), 13, reply.limit());
        return "reply " + hex.replace(HexFormat.of().formatHex(root.toString().getBytes()), "");
      }
      long stream = reply.getLong();
      for (int index = 0, count = reply.getInt(); index < count; index++) {
        byte[] name = (stream + "_" + index).getBytes();
        ByteBuffer chunk = exchange(isStreamed ? frame(6).putInt(name.length).put(name)
            : frame(0).putLong(stream).putInt(index));
        if (chunk.get(0) == 2 || chunk.get(0) == 8) {
          return outcome + " chunk-failure";
        }
        byte[] data = isStreamed
            ? socket.getInputStream().readNBytes((int) chunk.getLong(5 + name.length))
            : Arrays.copyOfRange(chunk.array(), 13, chunk.limit());
        outcome.append(" ").append(data.length).append(":").append(Arrays.hashCode(data));
      }
      return outcome + " blocks";
    } catch (IOException e) {
      socket.close();
      socket = null;
      return outcome + (e instanceof SocketTimeoutException ? " silence" : " closed");
    }
  }

  private static ByteBuffer frame(int type) {
    return ByteBuffer.allocate(4096).putLong(0).put((byte) type);
  }

  private ByteBuffer exchange(ByteBuffer frame) throws IOException {
    if (socket == null) {
      socket = new Socket("127.0.0.1", port);
      socket.setSoTimeout(10_000);
    }
    socket.getOutputStream().write(frame.putLong(0, frame.position()).array(), 0, frame.position());
    DataInputStream input = new DataInputStream(socket.getInputStream());
    return ByteBuffer.wrap(input.readNBytes((int) input.readLong() - 8));
  }

  /** Every fifth output has a stored checksum that is wrong. */
  private void writeOutput(int map) throws IOException {
    ByteArrayOutputStream data = new ByteArrayOutputStream();
    ByteArrayOutputStream index = new ByteArrayOutputStream();
    ByteArrayOutputStream sums = new ByteArrayOutputStream();
    new DataOutputStream(index).writeLong(0);
    for (int reducer = 0; reducer < REDUCERS; reducer++) {
      byte[] block = block();
      Adler32 sum = new Adler32();
      sum.update(block);
      checksums[map][reducer] = sum.getValue();
      data.write(block);
      new DataOutputStream(index).writeLong(data.size());
      new DataOutputStream(sums).writeLong(sum.getValue() + (map % 5 == 0 ? 7 : 0));
    }
    write("shuffle_0_" + map + "_0.data", data.toByteArray());
    write("shuffle_0_" + map + "_0.index", index.toByteArray());
    write("shuffle_0_" + map + "_0.checksum.ADLER32", sums.toByteArray());
  }

  private void write(String name, byte[] bytes) throws IOException {
    Path path = Path.of(ExecutorDiskUtils.getFilePath(dirs, 64, name));
    Files.createDirectories(path.getParent());
    Files.write(path, bytes);
  }

  private byte[] block() {
    byte[] block = new byte[random.nextInt(1 << random.nextInt(20))];
    random.nextBytes(block);
    return block;
  }

  private int[] reducers(boolean isBatch) {
    int start = reducer();
    return isBatch ? new int[] {start, start + 1 + random.nextInt(2)}
        : new int[] {start, reducer()};
  }

  private String[] names(Supplier<String> name) {
    return Stream.generate(name).limit(1 + random.nextInt(3)).toArray(String[]::new);
  }

  private int map() {
    return rarely() ? MAPS : random.nextInt(MAPS);
  }

  private int reducer() {
    return rarely() ? oneOf(-1, REDUCERS) : random.nextInt(REDUCERS - 1);
  }

  private boolean rarely() {
    return random.nextInt(40) == 0;
  }

  @SafeVarargs
  private <T> T oneOf(T... choices) {
    return choices[random.nextInt(choices.length)];
  }
}
