import java.util.List;
import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RestController;

/**
 * A Spring Boot service on loopback that answers with a customer's orders as JSON. They come from
 * H2, through HikariCP. The counter is its port.
 */
final class Spring implements Workload {
  private static final int CUSTOMERS = 2_000;

  private final String port;

  Spring(String[] arguments) {
    String[] settings = {
      "--server.address=127.0.0.1",
      "--server.port=0",
      "--server.tomcat.max-keep-alive-requests=-1",
      "--logging.level.root=error",
    };
    port =
        SpringApplication.run(Orders.class, settings)
            .getEnvironment()
            .getProperty("local.server.port");
  }

  @Override
  public long step() {
    return 0;
  }

  @Override
  public String counters() {
    return port;
  }

  @RestController
  @EnableAutoConfiguration
  static final class Orders {
    private final JdbcTemplate database;

    Orders(JdbcTemplate database) {
      this.database = database;
      database.execute(
          "create table orders(id int primary key, customer int, item varchar, cents int) as"
              + " select x, mod(x * 31, %d), 'item ' || mod(x, 97),".formatted(CUSTOMERS)
              + " mod(x * 7, 9973) from system_range(1, 50000)");
      database.execute("create index on orders(customer)");
    }

    @GetMapping("/")
    List<Map<String, Object>> ofAnyCustomer() {
      return database.queryForList(
          "select id, item, cents from orders where customer = ? order by cents desc",
          ThreadLocalRandom.current().nextInt(CUSTOMERS));
    }
  }
}
