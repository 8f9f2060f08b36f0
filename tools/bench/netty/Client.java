import io.netty.buffer.ByteBuf;
import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import org.apache.spark.network.TransportContext;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.client.ChunkReceivedCallback;
import org.apache.spark.network.client.RpcResponseCallback;
import org.apache.spark.network.client.StreamCallback;
import org.apache.spark.network.client.TransportClient;
import org.apache.spark.network.server.NoOpRpcHandler;

/** Keeps requests in flight, each in the fastest way that Spark's client has for its size. */
final class Client {
  private final Workload work;
  private final boolean mixed;
  private final ByteBuffer[] source;
  private final CountDownLatch drained;
  private final TransportClient client;
  private final Meter meter;
  private long next;

  Client(Workload work) throws Exception {
    this.work = work;
    mixed = work.op.equals("mixed");
    source = work.op.equals("put") ? work.workingSet() : null;
    drained = new CountDownLatch(work.depth + (mixed ? 1 : 0));
    client =
        new TransportContext(work.conf, new NoOpRpcHandler(), false, true)
            .createClientFactory()
            .createClient("127.0.0.1", Integer.parseInt(System.getenv("PORT")));
    meter = new Meter(work);
  }

  void run() throws Exception {
    long slots = drained.getCount();
    Runnable fill =
        () -> {
          for (int slot = 0; slot < slots; slot++) {
            new Slot(slot == work.depth).issue(System.nanoTime());
          }
        };
    client.getChannel().eventLoop().execute(fill);
    drained.await();
    readBack();
    meter.print(mixed ? work.sizeOf(Workload.SMALL) : work.size);
    System.exit(0);
  }

  private void readBack() throws Exception {
    CompletableFuture<Boolean> same = new CompletableFuture<>();
    Slot reader =
        new Slot(false) {
          @Override
          public void onSuccess(int chunk, ManagedBuffer body) {
            try {
              same.complete(body.nioByteBuffer().equals(work.block(chunk)));
            } catch (Throwable failure) {
              Workload.die(failure);
            }
          }
        };
    client.fetchChunk(0, work.blocks - 1, reader);
    if (!same.get()) {
      throw new Error("read-back differs");
    }
  }

  /** One request in flight. It issues the next from its callback, with no thread hand-off. */
  private class Slot implements ChunkReceivedCallback, RpcResponseCallback, StreamCallback {
    private final boolean small;
    private long issued;
    private int id;
    private ByteBuffer into;

    Slot(boolean small) {
      this.small = small;
    }

    void issue(long now) {
      issued = now;
      id = small ? Workload.SMALL : (int) (next++ % work.blocks);
      if (source != null && work.size >= 64 << 10) {
        ManagedBuffer name = new NioManagedBuffer(source[id].slice(0, 8));
        client.uploadStream(name, new NioManagedBuffer(source[id].duplicate()), this);
      } else if (source != null) {
        client.sendRpc(source[id].duplicate(), this);
      } else if (work.sizeOf(id) > 20 << 20) {
        // Above 20 MiB the frame decoder would copy a fetched chunk once more.
        client.stream(Integer.toString(id), this);
      } else {
        client.fetchChunk(0, id, this);
      }
    }

    @Override
    public void onSuccess(int chunk, ManagedBuffer body) {
      try {
        ByteBuf bytes = (ByteBuf) body.convertToNetty();
        if (bytes.nioBufferCount() == 1) {
          check(bytes.nioBuffer());
          done();
        } else {
          for (ByteBuffer part : bytes.nioBuffers()) {
            onData(null, part);
          }
          onComplete(null);
        }
        bytes.release();
      } catch (Throwable failure) {
        Workload.die(failure);
      }
    }

    @Override
    public void onSuccess(ByteBuffer ack) {
      done();
    }

    @Override
    public void onData(String stream, ByteBuffer data) {
      if (into == null) {
        into = work.take();
      }
      into.put(data);
    }

    @Override
    public void onComplete(String stream) {
      check(into.flip());
      work.pool.push(into);
      into = null;
      done();
    }

    @Override
    public void onFailure(int chunk, Throwable failure) {
      Workload.die(failure);
    }

    @Override
    public void onFailure(Throwable failure) {
      Workload.die(failure);
    }

    @Override
    public void onFailure(String stream, Throwable failure) {
      Workload.die(failure);
    }

    private void check(ByteBuffer block) {
      int size = work.sizeOf(id);
      if (block.remaining() != size
          || Workload.stamp(block, 0) != id
          || Workload.stamp(block, size - 8) != id) {
        Workload.die(new Error("wrong block " + id));
      }
    }

    private void done() {
      long now = System.nanoTime();
      if (small == mixed) {
        meter.record(issued, now);
      }
      if (meter.isOver()) {
        drained.countDown();
      } else {
        issue(now);
      }
    }
  }
}
