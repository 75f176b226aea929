package token

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
)

func sample(t *testing.T) (*pb.Token, string) {
	token := New(Hash([]byte("ca")), []string{"127.0.0.1:7460", "[::1]:7460"})
	text, err := Format(token)
	expect.NoError(t, err)
	return token, text
}

func TestTokenSurvivesBeingPasted(t *testing.T) {
	want, text := sample(t)
	if !regexp.MustCompile(`^[a-z0-9]+$`).MatchString(text) {
		t.Errorf("a double click would not select all of %s", text)
	}

	for _, pasted := range []string{
		text,
		" " + text + "\r\n",
		`"` + text + `"`,
		"'" + text + "'\n",
		text[:40] + "\n  " + text[40:],
	} {
		if got, err := Parse(pasted); err != nil || !proto.Equal(got, want) {
			t.Errorf("Parse(%q) = %v, %v", pasted, got, err)
		}
	}
}

func TestDamageIsNoticed(t *testing.T) {
	_, text := sample(t)
	noAddresses, err := Format(New(nil, nil))
	expect.NoError(t, err)
	damaged := []string{noAddresses, text + text}
	// The last letter is left alone, since some of its bits are padding.
	for i := len(prefix); i < len(text)-1; i++ {
		other := "a"
		if text[i] == 'a' {
			other = "b"
		}
		damaged = append(damaged, text[:i], text[:i]+other+text[i+1:], text[:i]+"!"+text[i+1:])
	}
	for _, text := range damaged {
		_, err := Parse(text)
		expect.Contains(t, fmt.Sprint(err), "damaged or cut short")
	}
	for _, text := range []string{"", "hunter2", text[1:]} {
		_, err := Parse(text)
		expect.Contains(t, fmt.Sprint(err), "not a Muster token", "muster token create")
	}
}

func TestOnlyItsOwnSecretMatchesARecord(t *testing.T) {
	mine, _ := sample(t)
	other, _ := sample(t)
	record := &pb.TokenRecord{Hash: Hash(mine.Secret)}
	matches := func(record *pb.TokenRecord, secret []byte) bool { return Check(record, secret, time.Time{}) == nil }
	if !matches(record, mine.Secret) {
		t.Error("the secret does not match its record")
	}
	if matches(record, other.Secret) || matches(record, record.Hash) || matches(record, nil) || matches(nil, nil) {
		t.Error("something other than the secret matches")
	}
	if mine.Id == other.Id {
		t.Errorf("two tokens have the id %s", mine.Id)
	}
}
