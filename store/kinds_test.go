package store

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/testing/expect"
	"muster/pb"
)

var (
	quotedInDocs    = regexp.MustCompile("`([^`]+)`")
	placeholderText = regexp.MustCompile("[A-Z]+")
)

// shapeOf hides what a pattern calls its placeholders.
func shapeOf(pattern string) string { return placeholderText.ReplaceAllString(pattern, "*") }

func TestTheDocsListEveryKindAndNoOther(t *testing.T) {
	page, err := os.ReadFile("../docs/keys.md")
	expect.NoError(t, err)

	documented := Set[*kind]{}
	for line := range strings.Lines(string(page)) {
		if !strings.HasPrefix(line, "| `") {
			continue
		}
		columns := strings.Split(line, "|")
		keys, value := columns[1], strings.Trim(columns[2], " `")
		for _, quoted := range quotedInDocs.FindAllStringSubmatch(keys, -1) {
			matching := kindsDocumentedAs(quoted[1])
			if len(matching) == 0 {
				t.Errorf("the docs list %s, and the table has no such kind", quoted[1])
			}
			for _, k := range matching {
				documented.Add(k)
				if k.record == nil {
					continue
				}
				if message := k.record.newMessage().ProtoReflect().Descriptor().Name(); string(message) != value {
					t.Errorf("%s holds a %s, and the docs say %s", k.pattern, message, value)
				}
			}
		}
	}
	for _, k := range kinds {
		if !documented.Has(k) {
			t.Errorf("docs/keys.md does not list %s", k.pattern)
		}
	}
}

// kindsDocumentedAs takes a key as the docs write it, where an ellipsis stands for any further segments.
func kindsDocumentedAs(key string) []*kind {
	shape, open := strings.CutSuffix(shapeOf(key), "…")
	return slices.DeleteFunc(slices.Clone(kinds), func(k *kind) bool {
		if open {
			return !strings.HasPrefix(shapeOf(k.pattern), shape)
		}
		return shapeOf(k.pattern) != shape
	})
}

func TestEveryKindsKeyIsReadBackAsThatKind(t *testing.T) {
	// The names need escaping, or look like the literal segments of other kinds.
	parts := keyParts{
		job:     JobKey{Namespace: "jobs", Name: "a/b%2F"},
		slot:    SlotID{Run: "index", Group: "node", Index: 7, Node: "status"},
		id:      "x/y z",
		seq:     42,
		version: 3,
	}
	for _, k := range kinds {
		key := k.key(parts)
		read, readParts, err := parseKey(key)
		if err != nil || read != k || k.key(readParts) != key {
			t.Errorf("%s was read as %+v of another kind than %s (%v)", key, readParts, k.pattern, err)
		}
	}
}

func TestKeysAreThoseOfFormat1(t *testing.T) {
	job := JobKey{Namespace: "default", Name: "a/b"}
	run := &pb.Run{Due: pb.Time(time.Unix(1e9, 0)), Number: 2}
	for _, test := range []struct{ got, want string }{
		{job.version(3), "versions/default/a%2Fb/0000000003"},
		{job.item(runKind, runName(run)), "runs/default/a%2Fb/2001-09-09T01:46:40.000Z+0000000002"},
		{job.allocPrefix("01"), "allocs/default/a%2Fb/01/"},
		{job.slot(SlotID{Group: "g", Index: 1}), "slots/default/a%2Fb/g/index/0000000001"},
		{job.slot(SlotID{Run: "r", Group: "g", Node: "n"}), "slots/default/a%2Fb/g/r/node/n"},
		{job.home(SlotID{Group: "g", Index: 1}), "homes/default/a%2Fb/g/0000000001"},
		{nodeHistory("n").eventKey(5), "events/nodes/n/0000000000000000005"},
		{VariableKey{Namespace: "default", Path: "x/y"}.key(), "vars/default/x%2Fy"},
		{requestEntry{sequence: 5, id: "ab"}.key(), "requests/0000000000000000005/ab"},
	} {
		if test.got != Prefix+test.want {
			t.Errorf("got %s, want %s", test.got, Prefix+test.want)
		}
	}
}

func TestWhatThisBuildDoesNotKnowIsIgnoredAndSurvivesARestore(t *testing.T) {
	t.Parallel()
	novel := map[string]string{
		Prefix + "volumes/default/data": `{"size":1}`,
		Prefix + "events/volumes/data":  "not JSON",
		nodeKey("a"):                    `{"id":"1","novel":true}`,
	}
	old := startEtcd(t)
	for key, value := range novel {
		_, err := old.Put(t.Context(), key, value)
		expect.NoError(t, err)
	}
	st := lead(t, old, "a")

	restored := startEtcd(t)
	nodes, err := Import(t.Context(), restored, time.Now(), &Rekeying{Reseal: func(VariableKey, []byte) []byte { return nil }}, func(receive func([]*pb.Entry) error) error {
		return st.Export(t.Context(), receive)
	})
	expect.NoError(t, err)
	if nodes["a"].GetId() != "1" {
		t.Errorf("the nodes are %v", nodes)
	}

	response, err := restored.Get(t.Context(), Prefix, clientv3.WithPrefix())
	expect.NoError(t, err)
	copied := map[string]string{}
	for _, kv := range response.Kvs {
		copied[string(kv.Key)] = string(kv.Value)
	}
	delete(copied, formatKey)
	delete(copied, clusterKey)
	if diff := cmp.Diff(novel, copied); diff != "" {
		t.Errorf("(-backed up +restored):\n%s", diff)
	}
}
