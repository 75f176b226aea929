version: v2
modules:
  - path: .
    includes: [pb]
breaking:
  use: [PACKAGE, FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED]
  ignore_only:
    # Only the console calls this service, so a field may go. Nodes of two releases still meet, so its number stays reserved.
    FIELD_NO_DELETE: [pb/console.proto]
lint:
  use: [BASIC]
  except:
    # Enum values are spelled as they appear in JSON: "running", not "STATE_RUNNING".
    - ENUM_VALUE_UPPER_SNAKE_CASE
    - PACKAGE_DIRECTORY_MATCH
