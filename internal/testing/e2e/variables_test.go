package e2e

import (
	"strings"
	"testing"

	"muster/internal/testing/rig"
)

func TestVariablesAreEditedItemByItem(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	const pem = "line one\nline two\n"
	c.Run("var", "put", "/db/main/", "user=me", "key=@"+rig.File(t, "key", pem), "--readers", "web-*").Exits(0)
	put := c.Nodes[0].Command("var", "put", "db/main", "password=-", "--remove", "user")
	put.Stdin = strings.NewReader("a=b c\r\n")
	rig.Spawn(t, put).Wait().Exits(0)
	for key, want := range map[string]string{"key": pem, "password": "a=b c"} {
		if got := c.Run("var", "get", "db/main", key).Exits(0).Stdout; got != want {
			t.Errorf("%s is %q, want %q", key, got, want)
		}
	}

	c.Run("var", "list", "db/").Exits(0, "db/main", "web-*")
	c.Run("var", "get", "db/main", "user").Exits(1, `no item "user"`)
	c.Run("var", "get", "db/mian").Exits(1, `did you mean "db/main"`)
	c.Run("var", "put", "db/../x", "a=b").Exits(2, "cannot be a variable's path")
	c.Run("var", "put", "big", "a="+strings.Repeat("x", 70_000)).Exits(2, "at most 64 KiB")
	c.Run("var", "delete", "db/main").Exits(0)
	c.Run("var", "get", "db/main").Exits(1)
}
