import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;

/** Updates, joins, groups and sorts rows of an in-memory database, and rolls back. */
final class H2 implements Workload {
  private static final String[] SET_UP = {
    "create table station(id int primary key, region varchar) as"
        + " select x, 'region ' || mod(x, 13) from system_range(0, 199)",
    "create table reading(id int primary key, station int, depth int) as"
        + " select x, mod(x * 31, 200), mod(x * 7919, 1009) from system_range(1, 20000)",
    "create index on reading(station)",
    "create index on reading(depth)",
  };
  private static final String[] QUERIES = {
    "select sum(depth) from reading join station on station = station.id"
        + " where depth < 100 group by region order by region",
    "select id from reading where station < 20 order by depth desc, id limit 50",
    "select count(distinct depth) from reading where id between 5000 and 7000",
  };

  private final Connection connection;

  H2(String[] arguments) throws SQLException {
    connection = DriverManager.getConnection("jdbc:h2:mem:;OPTIMIZE_REUSE_RESULTS=FALSE");
    try (Statement statement = connection.createStatement()) {
      for (String sql : SET_UP) {
        statement.execute(sql);
      }
    }
    connection.setAutoCommit(false);
  }

  @Override
  public long step() throws SQLException {
    try (Statement statement = connection.createStatement()) {
      long checksum = statement.executeUpdate("update reading set depth = 7 where station = 3");
      for (String sql : QUERIES) {
        try (ResultSet rows = statement.executeQuery(sql)) {
          while (rows.next()) {
            checksum = checksum * 31 + rows.getLong(1);
          }
        }
      }
      connection.rollback();
      return checksum;
    }
  }
}
