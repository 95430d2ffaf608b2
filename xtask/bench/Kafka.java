import java.io.IOException;
import java.io.Writer;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import kafka.server.KafkaConfig;
import kafka.server.KafkaRaftServer;
import kafka.tools.StorageTool;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.utils.Time;

/** A broker on loopback, which is its own controller. The counter is its port. */
final class Kafka implements Workload {
  private final int port;

  Kafka(String[] arguments) throws IOException {
    InetAddress loopback = InetAddress.getLoopbackAddress();
    String controller;
    try (ServerSocket first = new ServerSocket(0, 1, loopback);
        ServerSocket second = new ServerSocket(0, 1, loopback)) {
      port = first.getLocalPort();
      controller = "127.0.0.1:" + second.getLocalPort();
    }
    Path folder = Files.createTempDirectory(Path.of("").toAbsolutePath(), "kafka");
    Properties settings = new Properties();
    settings.put("process.roles", "broker,controller");
    settings.put("node.id", "1");
    settings.put("controller.quorum.voters", "1@" + controller);
    settings.put("controller.listener.names", "CONTROLLER");
    settings.put("listeners", "PLAINTEXT://127.0.0.1:" + port + ",CONTROLLER://" + controller);
    settings.put("log.dirs", folder.resolve("log").toString());
    settings.put("num.partitions", "4");
    Path file = folder.resolve("server.properties");
    try (Writer writer = Files.newBufferedWriter(file)) {
      settings.store(writer, null);
    }
    String[] format = {"format", "--cluster-id=" + Uuid.randomUuid(), "--config=" + file};
    StorageTool.execute(format, System.out);
    new KafkaRaftServer(KafkaConfig.fromProps(settings), Time.SYSTEM).startup();
  }

  @Override
  public long step() {
    return 0;
  }

  @Override
  public String counters() {
    return String.valueOf(port);
  }
}
