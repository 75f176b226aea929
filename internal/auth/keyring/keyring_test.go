package keyring

import (
	"bytes"
	"maps"
	"testing"

	"muster/internal/testing/expect"
)

func TestItemsOpenOnlyUnderTheirKeyAndName(t *testing.T) {
	key := Key(bytes.Repeat([]byte{1}, 32))
	items := map[string]string{"password": "hunter2"}
	sealed, err := key.Seal("default/a", items)
	expect.NoError(t, err)

	opened, err := key.Open("default/a", sealed)
	if err != nil || !maps.Equal(opened, items) || bytes.Contains(sealed, []byte("hunter2")) {
		t.Errorf("%q opened as %v, %v", sealed, opened, err)
	}
	if _, err := key.Open("default/b", sealed); err == nil {
		t.Error("it opened under another name")
	}
	if _, err := Key(bytes.Repeat([]byte{2}, 32)).Open("default/a", sealed); err == nil {
		t.Error("it opened under another key")
	}
}
